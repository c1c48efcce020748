"""Gets the MinHash signatures of stored documents, from the ledger or else from the shards."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from codetune.arrays import Array
from codetune.encode.documents import StoredDocuments
from codetune.preprocess.curation.contamination import RUN, runs_of
from codetune.preprocess.dedup.minhash import SIGNATURE, shingles_of, signatures_of
from codetune.preprocess.execution.workers import Workers
from codetune.progress import OnProgress, Progress
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest

Folders = Sequence[tuple[ShardFolder, Manifest]]

_SIGNED_AT_ONCE = 500


class Signed(NamedTuple):
    signatures: Array
    runs: Array  # The hashes of runs of words, by which a part of a document is found in another.


def sign_stored(
    folders: Folders, workers: Workers, on_progress: OnProgress, *, only_held_out: bool, with_runs: bool
) -> Signed:
    """Return the stored documents' signatures in ledger order. `with_runs` adds the hashes of their runs of words."""
    if only_held_out:
        folders = [
            (place, manifest) for place, manifest in folders if manifest.splits["validation"].documents
        ]
    if not with_runs:  # A ledger may hold signatures, but never runs.
        in_ledgers = _signatures_in_ledgers(folders, only_held_out)
        if in_ledgers is not None:
            return Signed(in_ledgers, np.empty(0, RUN))
    tasks = [
        partial(_sign_part, place.name, path, only_held_out, with_runs)
        for place, manifest in folders
        for path in manifest.ledger_files
    ]
    signatures = [np.empty(0, SIGNATURE)]
    runs = [np.empty(0, RUN)]
    for done, batches in workers.in_order(enumerate(tasks, 1)):
        signatures += [batch.signatures for batch in batches]
        runs += [batch.runs for batch in batches]
        on_progress(Progress("Reading stored documents", done, len(tasks), "files"))
    return Signed(np.concatenate(signatures), np.concatenate(runs))


def _wanted_rows(only_held_out: bool) -> pc.Expression:
    return pc.field("split") == "validation" if only_held_out else pc.field("split").is_valid()


def _signatures_in_ledgers(folders: Folders, only_held_out: bool) -> Array | None:
    """Return the signatures that the ledgers hold, or None if a folder was made without them."""
    parts = []
    for place, manifest in folders:
        folder = local_files(place, manifest, manifest.ledger_files)
        for path in manifest.ledger_files:
            ledger = read_ledger(folder, path, ["split", "signature"]).filter(_wanted_rows(only_held_out))
            signatures = ledger["signature"].to_pylist()
            if any(signature is None or len(signature) != SIGNATURE.itemsize for signature in signatures):
                return None
            parts.append(b"".join(signatures))
    return np.frombuffer(b"".join(parts), SIGNATURE)


def _sign_part(folder_name: str, ledger_file: str, only_held_out: bool, with_runs: bool) -> list[Signed]:
    """In a worker, decode the documents of one file of a ledger from their shards, and sign them."""
    stored = StoredDocuments(folder_name, held_out_for=None, ledger_files=[ledger_file])
    records = stored.records(_wanted_rows(only_held_out))
    signed = []
    while batch := list(itertools.islice(records, _SIGNED_AT_ONCE)):
        shingles = [shingles_of(stored.words(record)) for record in batch]
        runs = runs_of(shingles if with_runs else [])
        signed.append(Signed(signatures_of(shingles), runs))
    return signed
