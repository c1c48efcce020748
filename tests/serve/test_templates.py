import pytest

from codetune.inference.prompts import Code
from codetune.serve.templates import taken_apart

IN_A_REPOSITORY = Code("  a", "b", [("x.py", "x = 1\n")], "y.py", "team")
PROMPTS = {
    "<|fim_prefix|>  a<|fim_suffix|>b<|fim_middle|>": Code("  a", "b"),
    "<｜fim▁begin｜>  a<｜fim▁hole｜>b<｜fim▁end｜>": Code("  a", "b"),
    "<PRE>   a <SUF>b <MID>": Code("  a", "b"),
    "[SUFFIX]b[PREFIX]  a": Code("  a", "b"),
    "<[fim-suffix]>b<[fim-prefix]>  a<[fim-middle]>": Code("  a", "b"),
    "<|repo_name|>team\n<|file_sep|>x.py\nx = 1\n<|file_sep|>y.py\n<|fim_prefix|>  a<|fim_suffix|>b<|fim_middle|>": (
        IN_A_REPOSITORY
    ),
    "<repo_name>team<file_sep>x.py\nx = 1\n<file_sep><fim_prefix>y.py\n  a<fim_suffix>b<fim_middle>": IN_A_REPOSITORY,
    "x = '<fim_prefix>a<fim_suffix>b<fim_middle>": Code("x = '<fim_prefix>a<fim_suffix>b<fim_middle>"),
}


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_filled_template_is_taken_apart(prompt):
    assert taken_apart(prompt) == PROMPTS[prompt]
