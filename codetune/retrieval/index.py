"""The retriever: BM25 over windows of lines.

Code that resembles the lines above the cursor is often followed by the line that is wanted. BM25 finds such windows,
and each is then lined up with the cursor, so that a small budget of tokens goes to the lines that follow the match.
"""

import functools
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import bm25s
import numpy as np

from codetune.retrieval.windows import WINDOW, CodeFile, Snippet, code_lines, words_in

logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets itself to DEBUG.

_QUERY_LINES = 6
_LONGEST_QUERY = 4000  # Characters.
_CANDIDATES = 20
_LINES_BEFORE = 2  # Of a snippet, up to and with the line that matches the one above the cursor.
_LINES_AFTER = 4
_DECAY = 0.6  # How much less a line counts for each step away from the cursor.
_MOST_RECENT_FILES = 100
_SHORTEST_TELLING_LINE = 8  # Characters. A line such as `}` is in every file.
_LINES_TO_RECOGNISE = 200
_SHARE_TO_RECOGNISE = 0.5


class Place(NamedTuple):
    file: CodeFile
    line: int


class _Segment:
    """The windows of some files. bm25s cannot change an index, so neither can this."""

    def __init__(self, files: Iterable[CodeFile]) -> None:
        self.files = {file.path: file for file in files}
        self._windows: list[Place] = []
        vocabulary: dict[str, int] = defaultdict(itertools.count().__next__)
        word_ids = []
        for file in self.files.values():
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
        first = min(10 * _CANDIDATES, len(matching))
        lowest = np.partition(scores[matching], -first)[-first]
        for part in (matching[scores[matching] >= lowest], matching[scores[matching] < lowest]):
            for number in part[np.argsort(-scores[part], kind="stable")]:
                yield self._windows[number]

    def rarity(self, word: str) -> float:
        """Return a word's inverse document frequency."""
        windows_with_it = 0
        if word in self._vocabulary:
            ends = self._bm25.scores["indptr"]
            windows_with_it = ends[self._vocabulary[word] + 1] - ends[self._vocabulary[word]]
        return math.log(1 + (len(self._windows) + 1) / (windows_with_it + 1))


class Index:
    """An index never changes, so one thread can search it while another makes the next.

    Files that changed lately lie in a small segment of their own, which is quick to build again.
    """

    def __init__(self, files: dict[str, CodeFile], main: _Segment) -> None:
        self.files = files
        self._main = main
        self._recent = _Segment(file for path, file in files.items() if main.files.get(path) is not file)

    @classmethod
    def of(cls, files: Iterable[CodeFile]) -> Self:
        main = _Segment(files)
        return cls(main.files, main)

    def updated(self, files: dict[str, CodeFile]) -> "Index":
        """Return the index of these files, of which most are the very ones that this index has."""
        changed = sum(self._main.files.get(path) is not file for path, file in files.items())
        if changed > min(_MOST_RECENT_FILES, len(files) // 2):
            return Index.of(files.values())
        return Index(files, self._main)

    def search(self, prefix: str, edited: list[CodeFile]) -> list[Snippet]:
        """Return snippets for the cursor after `prefix`, the best first. None is from an edited file or its copy."""
        query = _query(prefix)

        def is_wanted(place: Place) -> bool:
            return not any(place.file.path == file.path or place.file.lines == file.lines for file in edited)

        return _snippets_at(self._lined_up(self._windows(query, is_wanted), query))

    def _windows(self, query: list[list[str]], is_wanted: Callable[[Place], bool]) -> list[Place]:
        """Return the best windows of each segment. Their scores cannot be compared, but lining up scores them anew."""
        words = set(itertools.chain(*query))
        windows: list[Place] = []
        for segment in (self._recent, self._main):
            current = filter(self._is_current, segment.ranked(words))
            windows += itertools.islice(filter(is_wanted, current), _CANDIDATES)
        return windows

    def _is_current(self, place: Place) -> bool:
        return self.files.get(place.file.path) is place.file

    def _lined_up(self, windows: list[Place], query: list[list[str]]) -> list[Place]:
        """Return for each window the line that is most like the one above the cursor, the best match first."""
        rarity = functools.cache(self._main.rarity)
        wanted = [set(words) for words in reversed(query)]

        @functools.cache
        def words_at(place: Place) -> set[str]:
            return set(words_in([place.file.lines[place.line]])) if place.line >= 0 else set()

        def likeness(place: Place) -> float:
            total = 0.0
            for distance, words in enumerate(wanted):
                others = words_at(Place(place.file, place.line - distance))
                if shared := words & others:
                    total += (
                        _DECAY**distance * math.fsum(map(rarity, shared)) * len(shared) / len(words | others)
                    )
            return total

        best = [
            max((Place(file, line) for line in file.clipped(start, start + WINDOW)), key=likeness)
            for file, start in windows
        ]
        return sorted(best, key=likeness, reverse=True)

    def edited_files(self, prefix: str, suffix: str, path: str | None) -> list[CodeFile]:
        """Return the saved file that an editor is showing. Most editors do not name it, so its lines tell it.

        Only a file from which a snippet could come is looked at. If several have as many lines, all are returned.
        """
        # An editor's path may count from another root.
        named = [self.files[path]] if path in self.files else []
        above = prefix.rpartition("\n")[0]
        below = suffix.partition("\n")[2]
        near = [*code_lines(above)[-_LINES_TO_RECOGNISE:], *code_lines(below)[:_LINES_TO_RECOGNISE]]
        telling = {line for line in near if len(line.strip()) >= _SHORTEST_TELLING_LINE} or set(near)
        places = self._windows(_query(prefix), lambda place: True)
        files = dict.fromkeys([*named, *(place.file for place in places)])
        shared = {file: len(telling.intersection(file.lines)) for file in files}
        most = max(shared.values(), default=0)
        if most < _SHARE_TO_RECOGNISE * len(telling):
            return named
        return [*(file for file, count in shared.items() if count == most), *named]


def _query(prefix: str) -> list[list[str]]:
    """Return the words of each line above the cursor. Its own line is left out, so that typing changes nothing."""
    above = prefix.rpartition("\n")[0]
    return [words_in([line]) for line in code_lines(above[-_LONGEST_QUERY:])[-_QUERY_LINES:]]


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
