"""Lays lines of Python out as a file, with indentation, blank lines, and line breaks inside brackets."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from codetune.spy.grammar import CLOSERS, OPENERS, depth_change

WIDTH = 88
INDENT = "    "

_DEEPEST_BREAK = 8  # Beyond this many brackets nothing is indented further, which keeps time and size linear.
_LEAST_INSIDE = 8  # Brackets that hold fewer characters are never broken open.
_FILLER = "\0"  # Gives a string's stand-in the width of the string.
DEFINITION = ("def ", "class ", "async def ")
IMPORT = ("import ", "from ")
_BRACKET = re.compile(r"[()\[\]{}]")
_BREAKS = [  # Where a long run inside brackets may break, best first.
    re.compile(rf"[()\[\]{{}}]|{pattern}")
    for pattern in (
        "(?<!async) (?=for |async for )",
        "(?<=,) ",
        " (?=if |else )",
        " (?=or |and )",
        r'(?<=["\0]) (?=\w{0,2}")',
    )
]


class OutputLine(NamedTuple):
    """A statement, a header or a comment. `"` and `#` stand for its strings and comments."""

    depth: int
    text: str
    offset: int  # Where it starts in the SPy.


def lay_out(lines: list[OutputLine], literals: list[str]) -> list[str]:
    """Return each line's text in the file, with the blank lines before it and the line break after it."""
    out = []
    used = 0  # The literals of the lines so far.
    for (depth, text, _), blank in zip(lines, _blank_lines(lines), strict=True):
        indent = INDENT * depth
        strings = text.count('"')
        if "#" in text:  # It is not wrapped to fit, since that would part a comment from its code.
            used += text.count("#")
            if "#" in text[:-1]:
                text = _broken_at_comments(text, indent)
        else:
            own_strings = literals[used : used + strings]
            code_width = len(indent) + len(text) - strings  # Without the strings' stand-ins.
            if code_width + sum(map(len, own_strings)) > WIDTH:
                text = _wrapped(text, indent, own_strings)
        used += strings
        out.append(f"{blank}{indent}{text}\n")
    return out


def _blank_lines(lines: list[OutputLine]) -> list[str]:
    """Return the blank lines to put before each line: around definitions, and after the imports."""
    blanks = [""] * len(lines)
    latest: dict[int, str] = {}  # The last statement at each depth.
    start = 0  # Where blank lines would go: before the statement's decorators and comments, if any.
    for index, (depth, text, _) in enumerate(lines):
        if lines[start].depth != depth:
            start = index
        if text[0] in "@#":
            continue
        if start and lines[start - 1].depth >= depth:  # Not the first statement of the file or its block.
            before = latest.get(depth, "")
            if text.startswith(DEFINITION) or before.startswith(DEFINITION):
                blanks[start] = "\n" if depth else "\n\n"
            elif not depth and text.startswith(IMPORT) != before.startswith(IMPORT):
                blanks[start] = "\n"
        latest[depth] = text
        start = index + 1
    return blanks


def _broken_at_comments(text: str, indent: str) -> str:
    """Break a statement after each comment inside its brackets."""
    first, *rest = text.split("#")
    out = [first]
    depth = depth_change(first)
    for index, part in enumerate(rest, 1):
        if index == len(rest) and not part:  # This comment ends the statement.
            out.append("#")
            break
        part = part.lstrip()
        level = depth - 1 if part[:1] in CLOSERS else depth
        level = min(level, _DEEPEST_BREAK)
        out.append(f"#\n{indent}{INDENT * level}{part}")
        depth += depth_change(part)
    return "".join(out)


def _wrapped(text: str, indent: str, strings: list[str]) -> str:
    """Break a statement that is too wide, with its strings at their real width. An import gets brackets for that."""
    if text.startswith("from ") and "," in text and "(" not in text:
        text = text.replace(" import ", " import (", 1) + ")"
    if not _BRACKET.search(text):
        return text
    first, *rest = text.split('"')
    widths = [len('"""') if "\n" in string else len(string) for string in strings]
    padded = first + "".join(
        f'"{_FILLER * (width - 1)}{part}' for width, part in zip(widths, rest, strict=True)
    )
    broken = "\n".join(_break(padded, indent, depth=0))
    return broken.replace(_FILLER, "")[len(indent) :]


def _break(text: str, indent: str, depth: int) -> Iterator[str]:
    """Open the widest pair of brackets, and give its items a line each if they do not fit on one."""
    fits = len(indent) + len(text) <= WIDTH or depth >= _DEEPEST_BREAK
    start, end = (0, 0) if fits else _widest_brackets(text)
    if end - start < _LEAST_INSIDE:
        yield indent + text
        return
    yield indent + text[:start]
    for item in _items(text[start:end], WIDTH - len(indent + INDENT), _BREAKS):
        yield from _break(item, indent + INDENT, depth + 1)
    yield from _break(text[end:], indent, depth + 1)


def _widest_brackets(text: str) -> tuple[int, int]:
    """Return where the inside of the widest outermost pair starts and ends. A closer that opens the text is skipped."""
    best_start = best_end = 0
    depth = 0
    start = 0
    for found in _BRACKET.finditer(text, 1 if text[0] in CLOSERS else 0):
        if found[0] in OPENERS:
            if not depth:
                start = found.end()
            depth += 1
        else:
            depth -= 1
            if not depth and found.start() - start > best_end - best_start:
                best_start, best_end = start, found.start()
    return best_start, best_end


def _items(text: str, width: int, breaks: list[re.Pattern[str]]) -> Iterator[str]:
    """Cut a too wide text at `breaks[0]` outside brackets, and each part that is still too wide at the next break."""
    if len(text) <= width or not breaks:
        yield text
        return
    depth = 0
    start = 0
    parts = []
    for found in breaks[0].finditer(text):  # Each is a bracket, or a space at which the text may break.
        if found[0] != " ":
            depth += 1 if found[0] in OPENERS else -1
        elif not depth:
            parts.append(text[start : found.start()])
            start = found.end()
    for part in [*parts, text[start:]]:
        yield from _items(part, width, breaks[1:])
