"""Reads other folders into the arrays in which workers look documents up.

Their shards are needed only for signatures that the ledger lacks.
"""

import array
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codetune.arrays import Array
from codetune.encode.documents import StoredDocuments
from codetune.errors import CodetuneError
from codetune.preprocess.curation.contamination import RUN, HeldOut, runs_of
from codetune.preprocess.dedup.known import (
    HELD_OUT,
    KNOWN,
    NEAR_KNOWN,
    PreviousIndex,
    Standing,
    file_keys,
    group_name,
    name_key,
    text_key,
)
from codetune.preprocess.dedup.minhash import SIGNATURE, NearSet, shingles_of, signatures_of
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.previous.inheriting import Previous
from codetune.preprocess.recipe import Recipe
from codetune.progress import OnProgress, Progress
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest
from codetune.shards.verify import check_file
from codetune.sources.unit import Source

Folders = Sequence[tuple[ShardFolder, Manifest]]

_COLUMNS = [
    "id",
    "source",
    "location",
    "repo",
    "path",
    "content_hash",
    "changes",
    "dropped",
    "duplicate_of",
    "split",
]
_DUPLICATES = ("duplicate", "near_duplicate")
_SIGNED_AT_ONCE = 500
_SORTED_AT_ONCE = 1 << 16


class _Signed(NamedTuple):
    signatures: Array
    runs: Array


def index_previous(
    previous: list[Previous], recipe: Recipe, sources: list[Source], workers: Workers, on_progress: OnProgress
) -> PreviousIndex:
    """Index what the folders of --previous hold, and in which split."""
    folders = [(folder.place, folder.manifest) for folder in previous]
    training = [source for source in sources if source.description.split == "train"]
    source_names = [source.description.name for source in training]
    drops_near_copies = recipe.curation.dedup == "near"
    # Without paths, only its likeness shows that a document is a trained one after an edit.
    signs_all = drops_near_copies or not all(source.sample.has_paths for source in training)

    # These grow in place, where a list of arrays would be held twice.
    keys = array.array("Q")
    is_held_out = array.array("B")
    names = array.array("Q")
    owners = array.array("I")
    for shards, manifest in folders:
        for row, standing in _rows_with_standing(shards, manifest, on_progress):
            row_keys = file_keys(row.repo, row.path, _place_of(row, source_names))
            if drops_near_copies and row.split:
                names.extend(row_keys)
                owners.extend([len(is_held_out)] * len(row_keys))
            if row.split == "validation" or (signs_all and row.split):
                is_held_out.append(standing.is_held_out)
            if recipe.splitting.hold_out_by in ("folder", "repo"):
                row_keys.append(name_key(group_name(recipe.splitting.hold_out_by, row.repo, row.path)))
            has_lost_its_copy = row.dropped in _DUPLICATES and row.duplicate_of is None  # To `remove`.
            if not has_lost_its_copy:
                row_keys.append(text_key(row.content_hash))
            keys.extend([key | standing for key in row_keys])
        del keys[_sort_distinct(np.frombuffer(keys, np.uint64)) :]

    signed = _sign(folders, workers, on_progress, only_held_out=not signs_all, with_runs=False)
    # A search finds the first near copy, and one that is held out must win.
    held_out_first = np.argsort(np.asarray(is_held_out) == 0, kind="stable")
    new_numbers = np.argsort(held_out_first).astype(np.uint32)
    by_name = np.argsort(np.asarray(names), kind="stable")
    return PreviousIndex(
        np.frombuffer(keys, np.uint64),
        NearSet.of(signed.signatures[held_out_first]),
        np.asarray(is_held_out)[held_out_first],
        np.asarray(names)[by_name],
        new_numbers[np.asarray(owners)[by_name]],
    )


def _sort_distinct(keys: Array) -> int:
    """Move the distinct keys to the front, without a copy of them all, and return their number."""
    keys.sort()
    size = min(len(keys), 1)
    for start in range(1, len(keys), _SORTED_AT_ONCE):
        part = keys[start : start + _SORTED_AT_ONCE]
        new = part[part != np.append(keys[size - 1], part[:-1])]
        keys[size : size + len(new)] = new
        size += len(new)
    return size


def index_held_out(names: list[str], workers: Workers, on_progress: OnProgress) -> HeldOut:
    """Index the validation documents of the folders that --decontaminate names."""
    opened = [StoredDocuments(name, "--decontaminate") for name in names]
    folders = [(stored.place, stored.manifest) for stored in opened]
    rows = (
        row
        for folder in folders
        for row, _ in _rows_with_standing(*folder, on_progress)
        if row.split == "validation"
    )
    keys = np.sort(np.array([text_key(row.content_hash) for row in rows], np.uint64))
    signed = _sign(folders, workers, on_progress, only_held_out=True, with_runs=True)
    return HeldOut(keys, NearSet.of(signed.signatures), np.sort(signed.runs))


class _Row(NamedTuple):
    source: str
    location: str
    repo: str | None
    path: str | None
    content_hash: str
    dropped: str | None
    duplicate_of: int | None
    split: str | None


def _rows_with_standing(
    shards: ShardFolder, manifest: Manifest, on_progress: OnProgress
) -> Iterator[tuple[_Row, Standing]]:
    """Yield the documents that are stored: here, under another name, or in an earlier folder."""
    folder = local_files(shards, manifest, manifest.ledger_files, on_progress)
    held_out: set[int] = set()
    for done, path in enumerate(manifest.ledger_files):
        on_progress(Progress(f"Reading {shards.label}", done, len(manifest.ledger_files), "files"))
        check_file(folder, path, manifest.files[path])
        ledger = read_ledger(folder, path, _COLUMNS)
        ledger = ledger.filter(
            pc.field("split").is_valid() | pc.field("dropped").isin([*_DUPLICATES, KNOWN, NEAR_KNOWN])
        )
        if not _is_sound(ledger):
            raise CodetuneError(
                f"{shards}/{path} is damaged (a document lacks its hash, place or split). Get it again."
            )
        held_out.update(ledger.filter(pc.field("split") == "validation")["id"].to_pylist())
        marked = pc.list_parent_indices(ledger["changes"]).filter(
            pc.equal(pc.list_flatten(ledger["changes"]), HELD_OUT)
        )
        earlier = set(marked.to_pylist())
        for number, row in enumerate(map(_Row, *(ledger[name].to_pylist() for name in _Row._fields))):
            if row.split:
                yield row, Standing.HELD_OUT if row.split == "validation" else Standing.TRAINED
            elif row.duplicate_of in held_out or number in earlier:
                yield row, Standing.COPY_OF_HELD_OUT
            else:
                yield row, Standing.COPY_OF_TRAINED


def _is_sound(ledger: pa.Table) -> bool:
    is_hash = pc.match_substring_regex(ledger["content_hash"], "^[0-9a-f]{64}$").fill_null(False)
    splits = set(ledger["split"].unique().to_pylist())
    return (
        pc.all(is_hash, min_count=0).as_py()
        and not ledger["location"].null_count
        and splits <= {"train", "validation", None}
    )


def _place_of(row: _Row, sources: list[str]) -> str | None:
    """Return a source file's `source/location`, under the current name of a lone source that was renamed."""
    if not row.path or not (row.path.endswith(row.location) or row.location.endswith(row.path)):
        return None
    is_renamed = len(sources) == 1 and row.source == row.repo
    return f"{sources[0] if is_renamed else row.source}/{row.location}"


def _sign(
    folders: Folders, workers: Workers, on_progress: OnProgress, *, only_held_out: bool, with_runs: bool
) -> _Signed:
    """Return the signatures of the stored documents, in the order of the ledgers."""
    if only_held_out:
        folders = [folder for folder in folders if folder[1].splits["validation"].documents]
    if not with_runs and (stored := _stored_signatures(folders, only_held_out)) is not None:
        return _Signed(stored, np.empty(0, RUN))
    parts = [(place.name, path) for place, manifest in folders for path in manifest.ledger_files]
    signatures = [np.empty(0, SIGNATURE)]
    runs = [np.empty(0, RUN)]
    for done, signed in workers.in_order(
        (number, partial(_sign_part, *part, only_held_out, with_runs)) for number, part in enumerate(parts, 1)
    ):
        signatures += [batch.signatures for batch in signed]
        runs += [batch.runs for batch in signed]
        on_progress(Progress("Reading stored documents", done, len(parts), "files"))
    return _Signed(np.concatenate(signatures), np.concatenate(runs))


def _stored_signatures(folders: Folders, only_held_out: bool) -> Array | None:
    """Return the signatures that the ledgers hold, or None if a folder was made without them."""
    wanted = pc.field("split") == "validation" if only_held_out else pc.field("split").is_valid()
    parts = []
    for place, manifest in folders:
        folder = local_files(place, manifest, manifest.ledger_files)
        for path in manifest.ledger_files:
            signatures = (
                read_ledger(folder, path, ["split", "signature"]).filter(wanted)["signature"].to_pylist()
            )
            if any(len(signature or b"") != SIGNATURE.itemsize for signature in signatures):
                return None
            parts.append(b"".join(signatures))
    return np.frombuffer(b"".join(parts), SIGNATURE)


def _sign_part(name: str, path: str, only_held_out: bool, with_runs: bool) -> list[_Signed]:
    stored = StoredDocuments(name, None, [path])
    records = stored.records(
        pc.field("split") == "validation" if only_held_out else pc.field("split").is_valid()
    )
    signed = []
    while shingles := [
        shingles_of(stored.words(record)) for record in itertools.islice(records, _SIGNED_AT_ONCE)
    ]:
        signed.append(_Signed(signatures_of(shingles), runs_of(shingles if with_runs else [])))
    return signed
