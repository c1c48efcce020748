"""A file as the retriever sees it: its lines, and the words on them."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

WINDOW = 10  # Lines that are searched together.
STRIDE = 5

_WORD = re.compile(r"[^\W\d]\w*")


class Snippet(NamedTuple):
    path: str
    text: str


class CodeFile:
    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.text = text

    @functools.cached_property
    def lines(self) -> list[str]:
        """Blank lines are left out, since they would only take up the budget."""
        return code_lines(self.text)

    def window_starts(self) -> range:
        return range(0, max(len(self.lines) - STRIDE, 1), STRIDE)

    def snippet(self, lines: range) -> Snippet:
        return Snippet(self.path, "".join(f"{self.lines[number]}\n" for number in lines))

    def clipped(self, start: int, end: int) -> range:
        return range(max(start, 0), min(end, len(self.lines)))


def code_lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.split("\n") if line.strip()]


def words_in(lines: Iterable[str]) -> list[str]:
    return _WORD.findall("\n".join(lines))
