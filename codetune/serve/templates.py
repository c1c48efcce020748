"""An editor may fill in a FIM template of its own choice, which need not be this model's."""

import re
from dataclasses import replace

from codetune.completion.code import Code
from codetune.models import fim_formats, repo_formats

_GLM = fim_formats.FimFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>")


def taken_apart(prompt: str) -> Code:
    """Return the code in a filled template, or the prompt as plain code if it is none.

    Text before the template is taken for another file's.
    """
    layouts = [*repo_formats.FORMATS, repo_formats.MELLUM]
    layout = next((form for form in layouts if _first_mark(prompt, form.file) >= 0), None)
    if layout is None:
        return _gap(prompt) or Code(prompt)
    opening, *others, last = prompt.split(layout.file)
    before, _, name = opening.partition(layout.repo or layout.file)
    gap = _gap(last)
    if gap is None and before.strip():  # Only a gap shows that such a token is not just a part of the code.
        return _gap(prompt) or Code(prompt)
    if gap and not gap.others and layout.file != repo_formats.FORMATS[0].file:
        # The path follows the gap's first token.
        path, _, prefix = gap.prefix.partition("\n")
        code = replace(gap, prefix=prefix)
    elif gap and not gap.others:
        path = ""
        code = gap
    else:
        path, _, text = last.partition("\n")
        code = _gap(text) or Code(text)
    files = [(other_path, text) for other_path, _, text in (other.partition("\n") for other in others)]
    return replace(code, others=[*_as_file(before), *files, *code.others], path=path, repo=name.strip())


def _gap(text: str) -> Code | None:
    """Return the prefix and suffix in a filled FIM template of any family, or None if the text is none.

    The family is that whose token comes first, since the code itself may spell another's.
    """
    found = filter(None, (_gap_in(text, form) for form in [*fim_formats.FORMATS, fim_formats.MELLUM, _GLM]))
    return min(found, key=lambda placed: placed[0], default=(0, None))[1]


def _gap_in(text: str, form: fim_formats.FimFormat) -> tuple[int, Code] | None:
    # SentencePiece's mark before a token is a space in text.
    prefix_mark, suffix_mark, middle_mark = (re.sub("^▁", " ", token or "") for token in form[:3])
    first_mark, second_mark = (suffix_mark, prefix_mark) if form.suffix_first else (prefix_mark, suffix_mark)
    start = _first_mark(text, first_mark.lstrip())
    if start < 0:
        return None
    inside = text[start:].removeprefix(first_mark.lstrip())
    middle = ""
    if middle_mark:
        inside, _, middle = inside.rpartition(middle_mark)
    first, has_second, second = inside.partition(second_mark)
    if not has_second:
        return None
    prefix, suffix = (second, first) if form.suffix_first else (first, second)
    if prefix_mark.startswith(" "):
        prefix = prefix.removeprefix(" ")
    # Text after the last token is the start of the answer, unless it is only left over from the template's own file.
    is_indentation = bool(middle) and "\n" not in middle and prefix.endswith("\n")
    is_left_over = middle.lstrip().startswith("<|") or not (middle.strip() or is_indentation)
    starts_inside_line = bool(_as_file(text[:start].rpartition("\n")[2]))
    if starts_inside_line and not (middle_mark and is_left_over):
        # Then it is code that speaks of these tokens.
        return None
    return start, Code(prefix if is_left_over else prefix + middle, suffix, _as_file(text[:start]))


def _first_mark(text: str, mark: str) -> int:
    """Return where a token first stands, or -1. One that opens a string is a part of the user's code."""
    found = re.search(f"(?<![\"'`]){re.escape(mark)}", text)
    return found.start() if found else -1


def _as_file(text: str) -> tuple[tuple[str, str], ...]:
    """Return the text before a template as context, unless it is only white space or a token such as <s>."""
    return () if re.fullmatch(r"\s*(?:<[^\s<>]*>\s*|\[gMASK\])*", text) else (("", text),)
