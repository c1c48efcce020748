"""An editor may fill in a FIM template of its own choice, which need not be this model's."""

import re
from dataclasses import replace
from typing import NamedTuple

from codetune.completion.code import Code
from codetune.models import fim_formats, repo_formats

_GLM = fim_formats.FimFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>")
_QWEN = repo_formats.FORMATS[0]


class _Template(NamedTuple):
    start: int  # Where its first token stands in the text.
    code: Code


def taken_apart(prompt: str) -> Code:
    """Return the code in a filled template, or the prompt as plain code if it is none.

    A template may list several files: `<repo>name<file>a.py\\ntext<file>b.py\\ntext`. The last holds the cursor.
    The others, and any text before the template, become context.
    """
    layouts = [*repo_formats.FORMATS, repo_formats.MELLUM]
    layout = next((form for form in layouts if _first_mark(prompt, form.file) is not None), None)
    if layout is None:
        return _gap_or_plain(prompt)
    opening, *others, last = prompt.split(layout.file)
    before, _, name = opening.partition(layout.repo) if layout.repo else (opening, "", "")
    gap = _gap(last)
    if gap is None and before.strip():  # This is code that only mentions the file token.
        return _gap_or_plain(prompt)
    if gap is None or gap.others:  # <file>path, a newline, and then the code or its FIM template.
        path, text = _path_and_text(last)
        code = _gap_or_plain(text)
    elif layout.file == _QWEN.file:  # <file><fim_prefix>code, with no path.
        path = ""
        code = gap
    else:  # <file><fim_prefix>path, a newline, and then the code.
        path, prefix = _path_and_text(gap.prefix)
        code = replace(gap, prefix=prefix)
    files = map(_path_and_text, others)
    return replace(code, others=[*_as_file(before), *files, *code.others], path=path, repo=name.strip())


def _path_and_text(file: str) -> tuple[str, str]:
    path, _, text = file.partition("\n")
    return path, text


def _gap_or_plain(text: str) -> Code:
    return _gap(text) or Code(text)


def _gap(text: str) -> Code | None:
    """Return the prefix and suffix in a filled FIM template of any family, or None if the text is none.

    The family is that whose token comes first, since the code itself may spell another's.
    """
    forms = [*fim_formats.FORMATS, fim_formats.MELLUM, _GLM]
    found = [template for form in forms if (template := _template_in(text, form))]
    return min(found, key=lambda template: template.start).code if found else None


def _template_in(text: str, form: fim_formats.FimFormat) -> _Template | None:
    """Return the filled FIM template of one family in a text, or None if it has none."""
    tokens = (form.prefix, form.suffix, form.middle or "")
    # SentencePiece's ▁ before a token is a space in text.
    prefix_mark, suffix_mark, middle_mark = (re.sub("^▁", " ", token) for token in tokens)
    first_mark, second_mark = (suffix_mark, prefix_mark) if form.suffix_first else (prefix_mark, suffix_mark)
    start = _first_mark(text, first_mark.lstrip())
    if start is None:
        return None
    inside = text[start:].removeprefix(first_mark.lstrip())
    tail = ""
    if middle_mark:
        inside, _, tail = inside.rpartition(middle_mark)
    first, has_second, second = inside.partition(second_mark)
    if not has_second:
        return None
    prefix, suffix = (second, first) if form.suffix_first else (first, second)
    if prefix_mark.startswith(" "):
        prefix = prefix.removeprefix(" ")
    answer_start = _answer_start(tail, prefix)
    starts_inside_line = bool(_as_file(text[:start].rpartition("\n")[2]))
    ends_at_middle_mark = middle_mark and not answer_start
    if starts_inside_line and not ends_at_middle_mark:  # This is code that only mentions the tokens.
        return None
    return _Template(start, Code(prefix + answer_start, suffix, _as_file(text[:start])))


def _answer_start(tail: str, prefix: str) -> str:
    """Return the text after a template's last token, or "" if it is only a stray token or stray white space."""
    is_indentation = bool(tail) and "\n" not in tail and prefix.endswith("\n")
    is_stray = tail.lstrip().startswith("<|") or not (tail.strip() or is_indentation)
    return "" if is_stray else tail


def _first_mark(text: str, mark: str) -> int | None:
    """Return where a token first stands. One that follows a quote is a string in the user's code, and is skipped."""
    found = re.search(f"(?<![\"'`]){re.escape(mark)}", text)
    return found.start() if found else None


def _as_file(text: str) -> tuple[tuple[str, str], ...]:
    """Return the text before a template as context, unless it is only white space or a token such as <s>."""
    return () if re.fullmatch(r"\s*(?:<[^\s<>]*>\s*|\[gMASK\])*", text) else (("", text),)
