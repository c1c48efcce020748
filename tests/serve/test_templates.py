import pytest

from codetune.completion.code import Code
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
    "<|code_prefix|>  a<|code_suffix|>b<|code_middle|>": Code("  a", "b"),
    "<s> <|fim_prefix|>  a<|fim_suffix|>b<|fim_middle|>\n": Code("  a", "b"),
    "Context:\nx = 1\n<|fim_prefix|>  a<|fim_suffix|>b<|fim_middle|>": Code(
        "  a", "b", (("", "Context:\nx = 1\n"),)
    ),
    "<fim_prefix><fim_suffix>b<fim_middle>  a": Code("  a", "b"),
    "<fim_suffix>b<fim_prefix>  a<fim_middle>": Code("  a", "b"),
    "<|fim_prefix|># <fim_prefix>x<fim_suffix>y<fim_middle><|fim_suffix|>b<|fim_middle|>": Code(
        "# <fim_prefix>x<fim_suffix>y<fim_middle>", "b"
    ),
    "<|fim_prefix|>  <filename>a<|fim_suffix|>b<|fim_middle|>": Code("  <filename>a", "b"),
    "<|fim_prefix|>  a<|fim_suffix|>b<|fim_middle|> ": Code("  a", "b"),
    "<|fim_prefix|>  a<|fim_suffix|>b<|fim_middle|><|im_end|>\n<|im_start|>assistant\n": Code("  a", "b"),
    "<|file_sep|><|fim_prefix|>a\nb<|fim_suffix|>c<|fim_middle|>": Code("a\nb", "c", [], "", ""),
    "# Builds [SUFFIX] then [PREFIX].\nx = ": Code("# Builds [SUFFIX] then [PREFIX].\nx = "),
    'f"{a}<fim_prefix>{b}<fim_suffix><fim_middle>"\n': Code(
        'f"{a}<fim_prefix>{b}<fim_suffix><fim_middle>"\n'
    ),
    "usage: cat <filename>\n": Code("usage: cat <filename>\n"),
    " <|repo_name|>team\n<|file_sep|>x.py\nx = 1\n<|file_sep|>y.py\n<|fim_prefix|>  a<|fim_suffix|>b<|fim_middle|>\n": (
        IN_A_REPOSITORY
    ),
    "x = '<fim_prefix>a<fim_suffix>b<fim_middle>": Code("x = '<fim_prefix>a<fim_suffix>b<fim_middle>"),
}


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_filled_template_is_taken_apart(prompt):
    assert taken_apart(prompt) == PROMPTS[prompt]
