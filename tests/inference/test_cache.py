"""A prompt that shares its start with the last one must get the answer that a fresh model gives."""

import pytest
import torch

from codetune.inference.constraints import Constraint
from codetune.inference.generator import Generator, Request
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from tests import tiny
from tests.train.architectures import ARCHITECTURES

_HYBRID = {"layer_types": ["conv", "full_attention"], "block_ff_dim": 64}
KINDS = {name: ARCHITECTURES[name] for name in ("qwen2", "gemma3", "longrope", "gpt2", "gpt_bigcode")}
KINDS |= {"sliding": ("starcoder2", {"sliding_window": 16}), "hybrid": ("lfm2", _HYBRID)}


@pytest.mark.parametrize("name", KINDS)
def test_the_cache_changes_no_answer(name, tokenizer, tmp_path):
    kind, changes = KINDS[name]
    folder = tiny.save_model(tmp_path / "model", tokenizer, kind, initializer_range=0.5, **changes)
    generator = Generator(find_model(str(folder)), False)
    ids = generator.encoder.encode([tiny.program(1, 2)])[0].tolist()
    read = []
    generator.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel())
    )
    first_reads = []
    for prompt in (ids[:50], ids[:80], ids[:80], ids[:40], ids[5:60]):
        read.clear()
        reply = generator.generate([Request(prompt, Constraint())], Sampling(max_new_tokens=4))[0]
        first_reads.append(read[0])
        logits = generator.model(torch.tensor([prompt + reply.ids]), use_cache=False).logits
        assert reply.ids == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
    assert first_reads == ([50, 80, 80, 40, 55] if name in ("longrope", "hybrid") else [50, 30, 1, 1, 55])
