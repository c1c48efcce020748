"""Finds the earlier document that a new one repeats, in 12 bytes for each key of a kept document."""

import numpy as np

from codetune.shards.rows import Array

NONE = -1


class KeyIndex:
    """Each document has one key in each band. Two documents that agree in any band are copies."""

    def __init__(self, bands: int) -> None:
        self._keys = [np.empty(0, np.uint64) for _ in range(bands)]
        self._ids = [np.empty(0, np.uint32) for _ in range(bands)]

    def find(self, keys: Array) -> Array:
        """For each row of `keys`, the earliest stored document that shares one of them, or NONE."""
        first = np.full(len(keys), NONE, np.int64)
        for band, (stored, ids) in enumerate(zip(self._keys, self._ids, strict=True)):
            if len(stored):
                order = np.argsort(keys[:, band])  # Searching in order keeps to the processor's cache.
                wanted = keys[order, band]
                places = np.minimum(np.searchsorted(stored, wanted), len(stored) - 1)
                hit = stored[places] == wanted
                rows, found = order[hit], ids[places[hit]]
                first[rows] = np.where(first[rows] == NONE, found, np.minimum(first[rows], found))
        return first

    def admit(self, keys: Array, ids: Array) -> Array:
        """Takes documents in order and stores those that are new. Returns the first copy of each, or NONE."""
        first = self.find(keys)
        seen: dict[int, int] = {}
        for row in self._colliding_rows(keys, np.flatnonzero(first == NONE)).tolist():
            own = keys[row].tolist()
            if earlier := [seen[key] for key in own if key in seen]:
                first[row] = min(earlier)
            else:
                seen.update(dict.fromkeys(own, int(ids[row])))
        self.store(keys[first == NONE], ids[first == NONE])
        return first

    def store(self, keys: Array, ids: Array) -> None:
        for band in range(len(self._keys)):
            order = np.argsort(keys[:, band], kind="stable" if len(self._keys) == 1 else None)
            places = np.searchsorted(self._keys[band], keys[order, band], side="right")
            self._keys[band] = np.insert(self._keys[band], places, keys[order, band])
            self._ids[band] = np.insert(self._ids[band], places, ids[order])

    @staticmethod
    def _colliding_rows(keys: Array, rows: Array) -> Array:
        """Those of `rows` that share a key with another of them: the few that must be settled one by one."""
        collides = np.zeros(len(rows), bool)
        for band in keys[rows].T:
            order = np.argsort(band)
            equal = np.flatnonzero(band[order[1:]] == band[order[:-1]])
            collides[order[equal]] = collides[order[equal + 1]] = True
        return np.asarray(rows[collides])
