"""Gaps as people leave them in an editor: the rest of a line, some lines, or an indented block."""

import re
from collections.abc import Callable

Span = tuple[int, int]

_LINE = re.compile(r"^([ \t]*)\S[^\n]*", re.MULTILINE)
_WORD_START = re.compile(r"(?<=[ (\[{.=,])[\w\"']")
_MOST_LINES = 4


def lines_of(text: str) -> list[re.Match[str]]:
    """Return the lines that are not blank, each with its indentation as the first group."""
    return list(_LINE.finditer(text))


def rest_of_line(lines: list[re.Match[str]], index: int, share: float) -> Span | None:
    """Return the span from one of a line's later words to its end. `share` picks the word."""
    line = lines[index]
    starts = [found.start() for found in _WORD_START.finditer(line.string, line.end(1) + 1, line.end())]
    return (starts[int(share * len(starts))], line.end()) if starts else None


def some_lines(lines: list[re.Match[str]], index: int, share: float) -> Span | None:
    """Return the span of one to four lines, without the first indentation. A `share` of 0 gives one line."""
    return lines[index].end(1), lines[min(index + int(share * _MOST_LINES), len(lines) - 1)].end()


def block(lines: list[re.Match[str]], index: int, share: float) -> Span | None:
    """Return the span of the first indented block that opens at `index` or after it."""

    def indent(number: int) -> int:
        return len(lines[number][1])

    first = next((n for n in range(max(index, 1), len(lines)) if indent(n) > indent(n - 1)), None)
    if first is None:
        return None
    end = next((n for n in range(first, len(lines)) if indent(n) < indent(first)), len(lines))
    return lines[first].end(1), lines[end - 1].end()


KINDS: dict[str, Callable[[list[re.Match[str]], int, float], Span | None]] = {
    "rest of line": rest_of_line,
    "line": some_lines,
    "block": block,
}


def editors_gap(text: str, kind: float, place: float, share: float) -> Span | None:
    """Return a gap that three draws between 0 and 1 choose. A quarter of the time it is None, to be cut at random."""
    cutters = [*KINDS.values(), None]
    cutter = cutters[int(kind * len(cutters))]
    lines = lines_of(text) if cutter else []
    return cutter(lines, int(place * len(lines)), share) if cutter and lines else None
