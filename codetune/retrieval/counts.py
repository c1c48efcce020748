"""Counts which tokens followed the longest context that a repository shares with the text at the cursor."""

import bisect
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from codetune.arrays import Array

# Contexts are compared at these lengths, so that a match which is one token longer does not hide all the others.
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
LONGEST_CONTEXT = _LENGTHS[-1]
_SORTED_BY = 3  # Tokens of context.
_BITS = 21  # Of an id.
_BETWEEN_FILES = -1
_MOST_PLACES = 50_000  # A context that occurs more often is judged by a sample.


class Match(NamedTuple):
    length: int  # Of the context, in tokens.
    table: "TokenTable"
    places: Array  # Of the tokens that followed it.


class TokenTable:
    """The tokens of some files, with their places sorted by the tokens before them, as in a suffix array.

    A *place* is an index into `ids`. A gap surrounds each file there, so that no context reaches into another.
    """

    def __init__(self, files: dict[str, Array]) -> None:
        gap = np.full(LONGEST_CONTEXT, _BETWEEN_FILES, np.int32)
        files_with_gaps = [part for ids in files.values() for part in (ids, gap)]
        self.ids = np.concatenate([gap, *files_with_gaps], dtype=np.int32)
        self._numbers = {path: number for number, path in enumerate(files)}
        self._ends = np.cumsum([len(gap) + len(ids) for ids in files.values()])
        # Here and below, adding 1 turns _BETWEEN_FILES into 0, since neither a bin nor a key can be negative.
        self.totals = np.bincount(self.ids + 1)[1:]  # How often each token occurs.
        # Places are sorted by a key, which packs the ids before the place, with the nearest in the highest bits.
        keys = np.zeros(len(self.ids), np.int64)
        for distance in range(1, _SORTED_BY + 1):
            keys <<= _BITS
            keys[distance:] += self.ids[:-distance] + 1
        order = np.argsort(keys).astype(np.int32)
        self._order = order[self.ids[order] != _BETWEEN_FILES]
        # Typing asks for the same again and again.
        self._after = functools.lru_cache(1024)(self._places_after)

    def mask_of(self, left_out: Iterable[str]) -> Array:
        """Return for each file whether it may be counted."""
        is_counted = np.ones(len(self._numbers), bool)
        is_counted[[self._numbers[path] for path in left_out if path in self._numbers]] = False
        return is_counted

    def longest(self, context: Sequence[int], allowed: Array, is_counted: Array) -> Match:
        """Find the longest end of `context` that an allowed token follows in a counted file.

        `allowed` is a mask of the tokens, and `is_counted` one of the files. Without a match, the length is 0.
        """
        backwards = list(reversed(context[-LONGEST_CONTEXT:]))
        for length in range(min(_SORTED_BY, len(backwards)), 0, -1):
            places = self._after(tuple(backwards[:length]))
            places = places[allowed[self.ids[places]]]
            if not is_counted.all():
                file_numbers = np.searchsorted(self._ends, places, "right")
                places = places[is_counted[file_numbers]]
            if len(places):
                return self._extended(Match(length, self, places), backwards)
        return Match(0, self, self._order[:0])

    def _places_after(self, backwards: tuple[int, ...]) -> Array:
        """Return the places after a context, whose ids are given last first. Of too many, return an even sample."""

        def context_at(place: int) -> tuple[int, ...]:
            return tuple(self.ids[place - len(backwards) : place][::-1].tolist())

        first = bisect.bisect_left(self._order, backwards, key=context_at)
        last = bisect.bisect_right(self._order, backwards, first, key=context_at)
        stride = (last - first) // _MOST_PLACES + 1
        places: Array = self._order[first:last:stride]
        return places

    def _extended(self, match: Match, backwards: list[int]) -> Match:
        """Lengthen a match id by id, and return it at the longest of _LENGTHS at which some place still agrees."""
        places = match.places
        for length in range(match.length + 1, len(backwards) + 1):
            places = places[self.ids[places - length] == backwards[length - 1]]
            if not len(places):
                break
            if length in _LENGTHS:
                match = Match(length, self, places)
        return match


class Followers(NamedTuple):
    length: int  # Of the context that they followed. With 0, they are counted wherever they stand.
    tokens: Array
    counts: Array
    is_only_nearby: bool  # Whether only the first table had that context.


class Counts:
    """Some tables, each without the files that must not be counted. The first has the text near the cursor."""

    def __init__(self, tables: list[tuple[TokenTable, Array]]) -> None:
        self._tables = tables
        self.tables = tuple(table for table, _ in tables)

    def followers(self, context: Sequence[int], allowed: Array) -> Followers:
        """Count the allowed tokens that followed the longest end of the context, or all of them if no end matches."""
        matches = self._longest(context, allowed)
        if matches:
            following = np.concatenate([match.table.ids[match.places] for match in matches])
            tokens, counts = np.unique(following, return_counts=True)
            is_only_nearby = all(match.table is self.tables[0] for match in matches)
            return Followers(matches[0].length, tokens, counts, is_only_nearby)
        totals = np.zeros(len(allowed), np.int64)
        for table in self.tables:
            totals[: len(table.totals)] += table.totals
        tokens = np.flatnonzero(totals * allowed)
        return Followers(length=0, tokens=tokens, counts=totals[tokens], is_only_nearby=False)

    def continuation(self, context: Sequence[int], allowed: Array, most: int) -> list[int]:
        """Guess up to `most` tokens. From the places that match the context best, follow the majority at each step."""
        matches = self._longest(context, allowed)
        if not matches:
            return []
        _, table, places = matches[0]
        following = []
        for distance in range(most):
            tokens, counts = np.unique(table.ids[places + distance], return_counts=True)
            token = int(tokens[counts.argmax()])
            if token == _BETWEEN_FILES:
                break
            following.append(token)
            places = places[table.ids[places + distance] == token]
        return following

    def _longest(self, context: Sequence[int], allowed: Array) -> list[Match]:
        matches = [table.longest(context, allowed, is_counted) for table, is_counted in self._tables]
        length = max(match.length for match in matches)
        return [match for match in matches if length and match.length == length]
