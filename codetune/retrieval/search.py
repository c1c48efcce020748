"""Finds snippets, with BM25 over windows of lines.

Code that resembles the lines above the cursor is often followed by the line that is wanted. BM25 finds such windows,
and each is then lined up with the cursor, so that a small budget of tokens goes to the lines that follow the match.
"""

import functools
import itertools
import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import bm25s
import numpy as np

from codetune.retrieval.windows import WINDOW, CodeFile, Snippet, code_lines, words_in

logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets itself to DEBUG.

_QUERY_LINES = 6
_LONGEST_QUERY = 4000  # Characters.
_CANDIDATES = 20
_LINES_BEFORE = 2  # Of a snippet, up to and with the line that matches the query's last.
_LINES_AFTER = 10
_QUICKLY_READ = 1000  # Characters.
_DECAY = 0.6  # How much less a line counts for each step away from the cursor.


class Place(NamedTuple):
    file: CodeFile
    line: int


class Segment:
    """The windows of some files. bm25s cannot change an index, so neither can this."""

    def __init__(self, files: Iterable[CodeFile]) -> None:
        self._windows: list[Place] = []
        vocabulary: dict[str, int] = defaultdict(itertools.count().__next__)
        word_ids = []
        for file in files:
            for start in file.window_starts():
                self._windows.append(Place(file, start))
                word_ids.append([vocabulary[word] for word in words_in(file.lines[start : start + WINDOW])])
        self._vocabulary = dict(vocabulary)
        self._bm25 = bm25s.BM25()
        if vocabulary:
            self._bm25.index((word_ids, self._vocabulary), create_empty_token=False, show_progress=False)

    def ranked(self, words: set[str]) -> Iterable[Place]:
        """Yield the windows that have any of the words, the best first."""
        ids = sorted(self._vocabulary[word] for word in words if word in self._vocabulary)
        if not ids:
            return
        scores = self._bm25.get_scores_from_ids(ids)
        matching = np.flatnonzero(scores)
        # Nearly every search ends within the first few, so the others are sorted only if it goes on.
        few = min(10 * _CANDIDATES, len(matching))
        lowest_of_few = np.partition(scores[matching], -few)[-few]
        is_among_few = scores[matching] >= lowest_of_few
        for part in (matching[is_among_few], matching[~is_among_few]):
            for number in part[np.argsort(-scores[part], kind="stable")]:
                yield self._windows[number]

    def rarity(self, word: str) -> float:
        """Return a word's inverse document frequency."""
        windows_with_it = 0
        if word in self._vocabulary:
            # The scores are a sparse matrix, in which a word's column has an entry for each window with that word.
            ends = self._bm25.scores["indptr"]
            windows_with_it = ends[self._vocabulary[word] + 1] - ends[self._vocabulary[word]]
        return math.log(1 + (len(self._windows) + 1) / (windows_with_it + 1))


def search(segments: list[Segment], prefix: str, is_wanted: Callable[[CodeFile], bool]) -> list[Snippet]:
    """Return snippets for the cursor after `prefix`, the best first. The last segment tells how rare a word is."""
    query = _query(prefix)
    words = set(itertools.chain(*query))
    windows: list[Place] = []
    for segment in segments:  # Their scores cannot be compared, but lining up scores them anew.
        wanted = (place for place in segment.ranked(words) if is_wanted(place.file))
        windows += itertools.islice(wanted, _CANDIDATES)
    rarity = functools.cache(segments[-1].rarity)
    return _snippets_at(_lined_up(windows, query, rarity))


def _lined_up(windows: list[Place], query: list[list[str]], rarity: Callable[[str], float]) -> list[Place]:
    """Return for each window the line that is most like the query's last, the best match first."""
    wanted = [set(words) for words in reversed(query)]

    @functools.cache
    def words_at(place: Place) -> set[str]:
        return set(words_in([place.file.lines[place.line]])) if place.line >= 0 else set()

    def likeness(place: Place) -> float:
        """Compare the lines up to `place` with the query's, pair by pair, going back from the cursor.

        A pair scores the summed rarity of its shared words, times the fraction of its words that are shared.
        Pairs further from the cursor count less.
        """
        total = 0.0
        for distance, words in enumerate(wanted):
            others = words_at(Place(place.file, place.line - distance))
            if shared := words & others:
                total += _DECAY**distance * math.fsum(map(rarity, shared)) * len(shared) / len(words | others)
        return total

    best = [
        max((Place(file, line) for line in file.clipped(start, start + WINDOW)), key=likeness)
        for file, start in windows
    ]
    return sorted(best, key=likeness, reverse=True)


def _query(prefix: str) -> list[list[str]]:
    """Return the words of some lines above the cursor, line by line.

    A new query brings new snippets, and the model must then read the whole prompt again. So in a longer file, the
    query ends at the recent line with the lowest hash, which tends to stay the same while a few more lines are typed.
    """
    above = prefix.rpartition("\n")[0]
    lines = code_lines(above[-_LONGEST_QUERY:])
    if len(above) > _QUICKLY_READ and lines:
        recent = range(len(lines))[-_LINES_AFTER:]
        last = min(recent, key=lambda number: zlib.crc32(lines[number].encode()))
        lines = lines[: last + 1]
    return [words_in([line]) for line in lines[-_QUERY_LINES:]]


def _snippets_at(matches: list[Place]) -> list[Snippet]:
    """Return the lines around each match, without a snippet that overlaps or repeats a better one."""
    snippets: dict[str, Snippet] = {}
    taken: set[Place] = set()
    for file, line in matches:
        lines = file.clipped(line + 1 - _LINES_BEFORE, line + 1 + _LINES_AFTER)
        places = {Place(file, number) for number in lines}
        if taken.isdisjoint(places):
            taken |= places
            snippet = file.snippet(lines)
            snippets.setdefault(snippet.text, snippet)
    return list(snippets.values())
