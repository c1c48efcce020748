from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import tiny

CASES = Path(__file__).parents[1] / "cases"
STOCK = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = "<|im_end|>"


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def trained(folder, number=0):
    """Each run of trained tokens, as text."""
    document, runs, before = folder.kept[number], [], False
    for token, is_trained in zip(folder.ids(document), folder.ids(document, "completion_mask"), strict=True):
        if is_trained:
            runs += [[]] * (not before)
            runs[-1] = [*runs[-1], token]
        before = is_trained
    return [folder.tokenizer.decode(run, skip_special_tokens=False) for run in runs]


def reference(folder, messages, **more):
    tokenizer = AutoTokenizer.from_pretrained(folder.path / "tokenizer")
    return tokenizer.apply_chat_template(messages, return_dict=False, **more)


@pytest.fixture
def with_template(tmp_path):
    def make(template, built=None, **config):
        built = built or tiny.byte_level()
        return "--tokenizer", tiny.save_tokenizer(tmp_path / "own", built, chat_template=template, **config)

    return make
