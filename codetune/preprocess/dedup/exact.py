"""An index of hash keys in sorted arrays, which finds a document's earlier copy in 12 bytes a document."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from codetune.arrays import Array

NONE = -1

Confirm = Callable[[Array, Array], Array]  # For pairs of ids that share a key, whether they are copies.


def _always(ids: Array, earlier: Array) -> Array:
    return np.ones(len(earlier), bool)


class KeyIndex:
    """Each document has a key in each of some columns, called bands. Two that agree in any band may be copies.

    Exact dedup has one band, the text's hash. Near dedup has many, each a hash of a part of a MinHash signature.
    """

    def __init__(self, bands: int, key_type: Any) -> None:
        self._keys: list[Array] = [np.empty(0, key_type) for _ in range(bands)]
        self._ids: list[Array] = [np.empty(0, np.uint32) for _ in range(bands)]

    @classmethod
    def of_sorted(cls, keys: Array, ids: Array) -> Self:
        """Return an index over arrays that have a sorted row for each band."""
        index = cls(bands=0, key_type=keys.dtype)
        index._keys = list(keys)
        index._ids = list(ids)
        return index

    def find(self, keys: Array, ids: Array, confirm: Confirm = _always) -> Array:
        """Return, for each document, the id of its earliest stored copy, or NONE.

        `keys` has a row for each document. `confirm` gets the `ids` of those that match, and the stored ids they match.
        """
        first = np.full(len(keys), NONE, np.int64)
        for band, (stored, owners) in enumerate(zip(self._keys, self._ids, strict=True)):
            if len(stored):
                order = np.argsort(keys[:, band])  # Searching in order keeps to the processor's cache.
                wanted = keys[order, band]
                positions = np.minimum(np.searchsorted(stored, wanted), len(stored) - 1)
                has_key = stored[positions] == wanted
                candidate_rows = order[has_key]
                candidates = owners[positions[has_key]]
                is_copy = confirm(ids[candidate_rows], candidates)
                rows = candidate_rows[is_copy]
                found = candidates[is_copy]
                first[rows] = np.where(first[rows] == NONE, found, np.minimum(first[rows], found))
        return first

    def admit(self, keys: Array, ids: Array, confirm: Confirm = _always) -> Array:
        """Take documents in order and store those that are new. Return the first copy of each, or NONE."""
        first = self.find(keys, ids, confirm)
        self._find_among_themselves(keys, ids, first, confirm)
        self.store(keys[first == NONE], ids[first == NONE])
        return first

    def _find_among_themselves(self, keys: Array, ids: Array, first: Array, confirm: Confirm) -> None:
        """Where `first` is NONE, fill in the id of the document's earliest copy in this same batch, if it has one."""
        seen: dict[tuple[int, int], int] = {}  # For a band and a key, the id of the first that had it.
        for row in self._colliding_rows(keys, np.flatnonzero(first == NONE)).tolist():
            band_keys = list(enumerate(keys[row].tolist()))
            earlier = np.array(sorted({seen[key] for key in band_keys if key in seen}), np.int64)
            copies = earlier[confirm(ids[row : row + 1], earlier)] if len(earlier) else earlier
            if len(copies):
                first[row] = copies[0]
            else:
                seen.update({key: int(ids[row]) for key in band_keys if key not in seen})

    def store(self, keys: Array, ids: Array) -> None:
        """Merge documents into each band, after any equal keys, so that a search finds the earliest."""
        for band in range(len(self._keys)):
            order = np.argsort(keys[:, band], kind="stable")
            positions = np.searchsorted(self._keys[band], keys[order, band], side="right")
            self._keys[band] = np.insert(self._keys[band], positions, keys[order, band])
            self._ids[band] = np.insert(self._ids[band], positions, ids[order])

    @staticmethod
    def _colliding_rows(keys: Array, rows: Array) -> Array:
        """Return those of `rows` that share a key with another of them: the few that must be settled one by one."""
        collides = np.zeros(len(rows), bool)
        for band in keys[rows].T:
            order = np.argsort(band)
            equals_next = np.flatnonzero(band[order[1:]] == band[order[:-1]])
            collides[order[equals_next]] = True
            collides[order[equals_next + 1]] = True
        return np.asarray(rows[collides])
