"""Reads other folders into the arrays in which workers look documents up."""

import array

import numpy as np

from codetune.arrays import Array
from codetune.encode.documents import StoredDocuments
from codetune.preprocess.curation.contamination import HeldOut
from codetune.preprocess.dedup.known import (
    PreviousIndex,
    Standing,
    file_keys,
    group_name,
    name_key,
    text_key,
    with_standing,
)
from codetune.preprocess.dedup.minhash import NearSet
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.previous.inheriting import Previous
from codetune.preprocess.previous.signing import sign_stored
from codetune.preprocess.previous.stored_rows import StoredRow, stored_rows
from codetune.preprocess.recipe import Recipe
from codetune.progress import OnProgress
from codetune.sources.unit import Source

_SORTED_AT_ONCE = 1 << 16


def index_previous(
    previous: list[Previous], recipe: Recipe, sources: list[Source], workers: Workers, on_progress: OnProgress
) -> PreviousIndex:
    """Index what the folders of --previous hold, and in which split."""
    builder = _IndexBuilder(recipe, [source for source in sources if source.description.split == "train"])
    for folder in previous:
        for row, standing in stored_rows(folder.place, folder.manifest, on_progress):
            builder.add(row, standing)
        builder.drop_repeated_keys()
    folders = [(folder.place, folder.manifest) for folder in previous]
    signed = sign_stored(
        folders, workers, on_progress, only_held_out=not builder.signs_trained, with_runs=False
    )
    return builder.finish(signed.signatures)


def index_held_out(names: list[str], workers: Workers, on_progress: OnProgress) -> HeldOut:
    """Index the validation documents of the folders that --decontaminate names."""
    opened = [StoredDocuments(name, "--decontaminate") for name in names]
    keys = []
    for stored in opened:
        for row, standing in stored_rows(stored.place, stored.manifest, on_progress):
            if standing is Standing.HELD_OUT:
                keys.append(text_key(row.content_hash))
    folders = [(stored.place, stored.manifest) for stored in opened]
    signed = sign_stored(folders, workers, on_progress, only_held_out=True, with_runs=True)
    return HeldOut(np.sort(np.array(keys, np.uint64)), NearSet.of(signed.signatures), np.sort(signed.runs))


class _IndexBuilder:
    """Gathers the fields of a `PreviousIndex`. Its arrays grow in place, where a list of arrays would be held twice."""

    def __init__(self, recipe: Recipe, training: list[Source]) -> None:
        self._source_names = [source.description.name for source in training]
        self._hold_out_by = recipe.splitting.hold_out_by
        self._drops_near_copies = recipe.curation.dedup == "near"
        # Held-out documents always get a MinHash signature. Trained ones need one too for --dedup near, and when a
        # source has no paths, since an edited document can then be recognised only by its similar text.
        has_paths = (source.sample.has_paths for source in training)
        self.signs_trained = self._drops_near_copies or not all(has_paths)
        self._keys = array.array("Q")
        # The documents that get a signature are numbered in the order in which they are added.
        self._is_held_out = array.array("B")  # By that number.
        # Pairs of a file's key and such a number, by which an edited file finds its own earlier versions.
        self._version_keys = array.array("Q")
        self._version_numbers = array.array("I")

    def add(self, row: StoredRow, standing: Standing) -> None:
        """Index a document under its file's names, its --hold-out-by group and, if that is still stored, its text."""
        keys = file_keys(row.repo, row.path, row.source_location(self._source_names))
        is_signed = standing is Standing.HELD_OUT or (standing is Standing.TRAINED and self.signs_trained)
        if is_signed:
            self._add_signed(keys, standing)
        if self._hold_out_by in ("folder", "repo"):
            keys.append(name_key(group_name(self._hold_out_by, row.repo, row.path)))
        if not row.has_lost_its_copy:
            keys.append(text_key(row.content_hash))
        for key in keys:
            self._keys.append(with_standing(key, standing))

    def _add_signed(self, name_keys: list[int], standing: Standing) -> None:
        """Note the split and the names of the next document for which `sign_stored` will return a signature."""
        number = len(self._is_held_out)
        self._is_held_out.append(standing.is_held_out)
        if self._drops_near_copies:
            for key in name_keys:
                self._version_keys.append(key)
                self._version_numbers.append(number)

    def drop_repeated_keys(self) -> None:
        distinct = _sort_distinct(np.frombuffer(self._keys, np.uint64))
        del self._keys[distinct:]

    def finish(self, signatures: Array) -> PreviousIndex:
        """Return the index, with held-out documents renumbered to come first, so that a search prefers them."""
        is_held_out = np.asarray(self._is_held_out)
        held_out_first = np.argsort(is_held_out == 0, kind="stable")
        new_number_of = np.argsort(held_out_first).astype(np.uint32)
        version_keys = np.asarray(self._version_keys)
        version_numbers = new_number_of[np.asarray(self._version_numbers)]
        by_key = np.argsort(version_keys, kind="stable")
        return PreviousIndex(
            keys=np.frombuffer(self._keys, np.uint64),
            near=NearSet.of(signatures[held_out_first]),
            is_held_out=is_held_out[held_out_first],
            version_keys=version_keys[by_key],
            version_numbers=version_numbers[by_key],
        )


def _sort_distinct(keys: Array) -> int:
    """Sort `keys` in place, move one of each to the front, and return how many those are.

    `np.unique` would copy them all, so the repeats are dropped from one part at a time.
    """
    keys.sort()
    if not len(keys):
        return 0
    kept = 1  # `keys[:kept]` is finished. The first key cannot be a repeat.
    for start in range(1, len(keys), _SORTED_AT_ONCE):
        part = keys[start : start + _SORTED_AT_ONCE]
        last_kept = keys[kept - 1]
        key_before_each = np.append(last_kept, part[:-1])
        new = part[part != key_before_each]
        keys[kept : kept + len(new)] = new
        kept += len(new)
    return kept
