"""Reads from a folder's ledger which documents are stored, and in which split."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from codetune.errors import CodetuneError
from codetune.preprocess.dedup.known import HELD_OUT, KNOWN, NEAR_KNOWN, Standing
from codetune.progress import OnProgress, Progress
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest
from codetune.shards.verify import check_file

_DUPLICATES = ("duplicate", "near_duplicate")


class StoredRow(NamedTuple):
    """The ledger's columns that say which document this is, and where its text is stored."""

    source: str
    location: str  # The file in the source that it was read from, and its line or row in a data file.
    repo: str | None
    path: str | None  # Its path in its repository.
    content_hash: str
    dropped: str | None
    duplicate_of: int | None
    split: str | None

    @property
    def has_lost_its_copy(self) -> bool:
        """Tell whether this was dropped as a copy of a document that `remove` has since taken out."""
        return self.dropped in _DUPLICATES and self.duplicate_of is None

    def source_location(self, current_sources: list[str]) -> str | None:
        """Return the `source/location` under which this run would read the file, or None for a row of a data file."""
        if not self.path:
            return None
        # A whole file's location and path both end in its name, though they may start from different folders.
        is_whole_file = self.path.endswith(self.location) or self.location.endswith(self.path)
        if not is_whole_file:
            return None
        # A source named like its repository was a checkout. If this run has just one source, assume that it is the
        # same checkout, perhaps in a renamed folder, and use its present name.
        is_same_checkout = len(current_sources) == 1 and self.source == self.repo
        source = current_sources[0] if is_same_checkout else self.source
        return f"{source}/{self.location}"


def stored_rows(
    shards: ShardFolder, manifest: Manifest, on_progress: OnProgress
) -> Iterator[tuple[StoredRow, Standing]]:
    """Yield each document that is in a split, or was dropped as a copy of one in this or an earlier folder."""
    held_out_ids: set[int] = set()
    for ledger in _stored_parts(shards, manifest, on_progress):
        held_out_ids.update(ledger.filter(pc.field("split") == "validation")["id"].to_pylist())
        held_out_before = _rows_with_change(ledger, HELD_OUT)
        columns = [ledger[name].to_pylist() for name in StoredRow._fields]
        for number, row in enumerate(map(StoredRow, *columns)):
            if row.split == "validation":
                yield row, Standing.HELD_OUT
            elif row.split == "train":
                yield row, Standing.TRAINED
            elif row.duplicate_of in held_out_ids or number in held_out_before:
                yield row, Standing.COPY_OF_HELD_OUT
            else:
                yield row, Standing.COPY_OF_TRAINED


def _stored_parts(shards: ShardFolder, manifest: Manifest, on_progress: OnProgress) -> Iterator[pa.Table]:
    """Yield each file of the ledger, checked, and with only the rows of stored documents."""
    folder = local_files(shards, manifest, manifest.ledger_files, on_progress)
    is_stored = pc.field("split").is_valid() | pc.field("dropped").isin([*_DUPLICATES, KNOWN, NEAR_KNOWN])
    for done, path in enumerate(manifest.ledger_files):
        on_progress(Progress(f"Reading {shards.label}", done, len(manifest.ledger_files), "files"))
        check_file(folder, path, manifest.files[path])
        ledger = read_ledger(folder, path, ["id", "changes", *StoredRow._fields]).filter(is_stored)
        if not _is_sound(ledger):
            raise CodetuneError(
                f"{shards}/{path} is damaged (a document lacks its hash, place or split). Get it again."
            )
        yield ledger


def _rows_with_change(ledger: pa.Table, change: str) -> set[int]:
    all_changes = pc.list_flatten(ledger["changes"])
    row_of_each = pc.list_parent_indices(ledger["changes"])
    return set(row_of_each.filter(pc.equal(all_changes, change)).to_pylist())


def _is_sound(ledger: pa.Table) -> bool:
    """Tell whether every row has a SHA-256 and a location, and names no unknown split."""
    is_hash = pc.match_substring_regex(ledger["content_hash"], "^[0-9a-f]{64}$").fill_null(False)
    splits = set(ledger["split"].unique().to_pylist())
    return (
        pc.all(is_hash, min_count=0).as_py()
        and not ledger["location"].null_count
        and splits <= {"train", "validation", None}
    )
