"""Reads other folders into the arrays in which workers look documents up. Only signatures need their shards."""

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
    Known,
    file_keys,
    group_name,
    name_key,
    text_key,
)
from codetune.preprocess.dedup.minhash import SIGNATURE, NearSet, shingles_of, signatures_of
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.recipe import Recipe
from codetune.progress import OnProgress, Progress
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest
from codetune.shards.verify import check_file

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
_COPIES = ("duplicate", "near_duplicate")
_SIGNED_AT_ONCE, _SORTED_AT_ONCE = 500, 1 << 16


class _Signed(NamedTuple):
    signatures: Array
    runs: Array


def index_previous(
    folders: Folders, recipe: Recipe, sources: list[str], workers: Workers, on_progress: OnProgress
) -> Known:
    """`sources` are the names of this run's."""
    # These grow in place, where a list of arrays would be held twice.
    keys, sides, names, owners = array.array("Q"), array.array("B"), array.array("Q"), array.array("I")
    for place, manifest in folders:
        for row, is_held_out in _sided_rows(place, manifest, on_progress):
            own = file_keys(row.repo, row.path, _place_of(row, sources))
            if recipe.curation.dedup == "near" and row.split:
                names.extend(own)
                owners.extend([len(sides)] * len(own))
                sides.append(is_held_out)
            if recipe.splitting.hold_out_by in ("folder", "repo"):
                own.append(name_key(group_name(recipe.splitting.hold_out_by, row.repo, row.path)))
            if (
                row.dropped not in _COPIES or row.duplicate_of is not None
            ):  # Else `remove` took the stored copy.
                own.append(text_key(row.content_hash))
            keys.extend([key | is_held_out for key in own])
        del keys[_sort_distinct(np.frombuffer(keys, np.uint64)) :]
    signed = _sign(folders if recipe.curation.dedup == "near" else [], False, workers, on_progress)
    order = np.argsort(np.asarray(names), kind="stable")
    return Known(
        np.frombuffer(keys, np.uint64),
        NearSet.of(signed.signatures),
        np.asarray(sides),
        np.asarray(names)[order],
        np.asarray(owners)[order],
    )


def _sort_distinct(keys: Array) -> int:
    """Moves the distinct keys to the front, without a copy of them all, and returns their number."""
    keys.sort()
    size = min(len(keys), 1)
    for start in range(1, len(keys), _SORTED_AT_ONCE):
        part = keys[start : start + _SORTED_AT_ONCE]
        new = part[part != np.append(keys[size - 1], part[:-1])]
        keys[size : (size := size + len(new))] = new
    return size


def index_held_out(names: list[str], workers: Workers, on_progress: OnProgress) -> tuple[HeldOut, list[str]]:
    """Also returns the folders' fingerprints."""
    folders = [
        (one.place, one.manifest) for one in (StoredDocuments(name, "--decontaminate") for name in names)
    ]
    rows = (
        row for folder in folders for row, _ in _sided_rows(*folder, on_progress) if row.split == "validation"
    )
    keys = np.sort(np.array([text_key(row.content_hash) for row in rows], np.uint64))
    signed = _sign(folders, True, workers, on_progress)
    held_out = HeldOut(keys, NearSet.of(signed.signatures), np.sort(signed.runs))
    return held_out, sorted({manifest.fingerprint for _, manifest in folders})


class _Row(NamedTuple):
    source: str
    location: str
    repo: str | None
    path: str | None
    content_hash: str
    dropped: str | None
    duplicate_of: int | None
    split: str | None


def _sided_rows(
    place: ShardFolder, manifest: Manifest, on_progress: OnProgress
) -> Iterator[tuple[_Row, bool]]:
    """The documents that are stored, here or under another name or earlier, each with whether it is validation."""
    folder, held_out = local_files(place, manifest, manifest.ledger_files, on_progress), set[int]()
    for done, path in enumerate(manifest.ledger_files):
        on_progress(Progress(f"Reading {place.label}", done, len(manifest.ledger_files), "files"))
        check_file(folder, path, manifest.files[path])
        ledger = read_ledger(folder, path, _COLUMNS)
        ledger = ledger.filter(
            pc.field("split").is_valid() | pc.field("dropped").isin([*_COPIES, KNOWN, NEAR_KNOWN])
        )
        if not _is_sound(ledger):
            raise CodetuneError(
                f"{place}/{path} is damaged (a document lacks its hash, place or split). Get it again."
            )
        held_out.update(ledger.filter(pc.field("split") == "validation")["id"].to_pylist())
        marked = pc.list_parent_indices(ledger["changes"]).filter(
            pc.equal(pc.list_flatten(ledger["changes"]), HELD_OUT)
        )
        earlier = set(marked.to_pylist())
        for number, row in enumerate(map(_Row, *(ledger[name].to_pylist() for name in _Row._fields))):
            yield row, row.split == "validation" or row.duplicate_of in held_out or number in earlier


def _is_sound(ledger: pa.Table) -> bool:
    is_hash = pc.match_substring_regex(ledger["content_hash"], "^[0-9a-f]{64}$").fill_null(False)
    splits = set(ledger["split"].unique().to_pylist())
    return (
        pc.all(is_hash, min_count=0).as_py()
        and not ledger["location"].null_count
        and splits <= {"train", "validation", None}
    )


def _place_of(row: _Row, sources: list[str]) -> str | None:
    """Of a source file. A lone source may have another name each time, such as its date."""
    if not row.path or not (row.path.endswith(row.location) or row.location.endswith(row.path)):
        return None
    is_renamed = len(sources) == 1 and row.source == row.repo
    return f"{sources[0] if is_renamed else row.source}/{row.location}"


def _sign(folders: Folders, only_held_out: bool, workers: Workers, on_progress: OnProgress) -> _Signed:
    """The stored documents, in the order of the ledgers."""
    parts = [(place.name, path) for place, manifest in folders for path in manifest.ledger_files]
    signatures, runs = [np.empty(0, SIGNATURE)], [np.empty(0, RUN)]
    for done, signed in workers.in_order(
        (n, partial(_sign_part, *part, only_held_out)) for n, part in enumerate(parts, 1)
    ):
        signatures += [one.signatures for one in signed]
        runs += [one.runs for one in signed]
        on_progress(Progress("Reading stored documents", done, len(parts), "files"))
    return _Signed(np.concatenate(signatures), np.concatenate(runs))


def _sign_part(name: str, path: str, only_held_out: bool) -> list[_Signed]:
    stored = StoredDocuments(name, None, [path])
    records = stored.records(
        pc.field("split") == "validation" if only_held_out else pc.field("split").is_valid()
    )
    signed = []
    while shingles := [
        shingles_of(stored.words(record)) for record in itertools.islice(records, _SIGNED_AT_ONCE)
    ]:
        signed.append(_Signed(signatures_of(shingles), runs_of(shingles if only_held_out else [])))
    return signed
