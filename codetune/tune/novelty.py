"""Tells new lines from those that were only moved, reformatted, brought back or copied, by their runs of words."""

import re
from collections.abc import Iterable

import numpy as np
from rapidfuzz.distance import Indel

from codetune.arrays import Array

MOVED = 12  # So many words in a row that were deleted elsewhere have been moved.
COPIED = 60  # Shorter runs recur in code that people type.

_WORD = re.compile(r"\w+")
_CONTEXT = 3  # Lines.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Runs:
    """The set of all runs of `length` words in a row in some texts. Layout, quotes and commas do not count."""

    def __init__(self, texts: Iterable[str], length: int) -> None:
        self._length = length
        hashes = [_hashes_of_runs(_WORD.findall(text), length) for text in texts]
        # A 0 always stands first, so that the search in `_has` finds an entry at or below any hash.
        self._hashes = np.sort(np.concatenate([np.zeros(1, np.uint64), *hashes]))

    def remove(self, other: "Runs") -> None:
        self._hashes = self._hashes[~other._has(self._hashes) | (self._hashes == 0)]

    def lines_outside(self, text: str, numbers: frozenset[int]) -> frozenset[int]:
        """Keep those of the line `numbers` whose line in `text` has a word that no run of this set covers.

        A line without words, such as `)`, is dropped only if the line above it was dropped.
        """
        words_of_lines = [_WORD.findall(line) for line in text.split("\n")]
        words = [word for line in words_of_lines for word in line]
        is_known = self._has(_hashes_of_runs(words, self._length))
        # Each word lies in `length` neighbouring runs. This counts the known ones among them.
        runs_over_word = np.convolve(is_known, np.ones(self._length, int), "valid")
        outside: set[int] = set()
        start = 0
        for number, line in enumerate(words_of_lines):
            if line:
                is_outside = not runs_over_word[start : start + len(line)].all()
            else:
                is_outside = number - 1 in outside or number - 1 not in numbers
            if is_outside and number in numbers:
                outside.add(number)
            start += len(line)
        return frozenset(outside)

    def _has(self, hashes: Array) -> Array:
        places = np.searchsorted(self._hashes, hashes, "right") - 1
        found: Array = self._hashes[places] == hashes
        return found


def changes_between(old: str, new: str) -> tuple[frozenset[int], list[str]]:
    """Return the numbers of the lines that were added, and each deleted passage with the lines around it."""
    old_lines = [line.strip() for line in old.split("\n")]
    new_lines = [line.strip() for line in new.split("\n")]
    added: set[int] = set()
    deleted = []
    for change in Indel.opcodes(old_lines, new_lines):
        if change.tag == "insert":
            added.update(range(change.dest_start, change.dest_end))
        elif change.tag == "delete":
            first = max(change.src_start - _CONTEXT, 0)
            deleted.append("\n".join(old_lines[first : change.src_end + _CONTEXT]))
    return frozenset(added), deleted


def without_lines(text: str, numbers: frozenset[int]) -> str:
    return "\n".join(line for number, line in enumerate(text.split("\n")) if number not in numbers)


def _hashes_of_runs(words: list[str], length: int) -> Array:
    """Return a hash of every `length` words in a row. Both ends are padded, so each word is in `length` runs."""
    word_hashes = np.array(list(map(hash, words)), np.int64).view(np.uint64)
    padded = np.pad(word_hashes, length - 1, constant_values=1)
    count = len(padded) - length + 1
    hashes = np.zeros(count, np.uint64)
    for offset in range(length):
        hashes = hashes * _MULTIPLIER + padded[offset : offset + count]
    return hashes
