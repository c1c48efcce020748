"""transformers 4 gives each architecture the logits of transformers 5, with settings that are not the defaults."""

import pytest

from codetune.models.tokenizer import load_tokenizer
from codetune.train.export.older_keys import add_older_keys
from tests import tiny
from tests.interop.predict import predict
from tests.interop.runtimes import in_transformers_4
from tests.train.architectures import ARCHITECTURES

PROMPT = " ".join(
    tiny.WORDS * 10
)  # Words alone, since transformers 5 gives qwen2 its own rules for the rest.


def test_the_older_keys_carry_every_setting(tokenizer, tmp_path):
    expected = {}
    for name, (kind, changes) in ARCHITECTURES.items():
        folder = tiny.save_model(tmp_path / name, tokenizer, kind, initializer_range=0.3, **changes)
        expected[name] = predict(folder, PROMPT)
        add_older_keys(folder, load_tokenizer(folder))
    found = in_transformers_4(*((tmp_path / name, PROMPT) for name in expected))
    assert {name: own["logprobs"] for name, own in zip(expected, found, strict=True)} == {
        name: pytest.approx(own["logprobs"], abs=1e-3) for name, own in expected.items()
    }
