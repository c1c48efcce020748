"""Reads the documents of a shard folder back from their tokens."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from codetune.arrays import Array, offsets
from codetune.encode.stored import StoredConversation, StoredText
from codetune.errors import CodetuneError
from codetune.network import is_url
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import MANIFEST, SPLITS, Shard
from codetune.shards.reader import SplitReader
from codetune.shards.scored_rows import ScoredRows
from codetune.shards.verify import check_file, check_shard, checked_tokenizer
from codetune.spy.words import words_of

Piece = tuple[Array, Array | None]  # Ids, and the mask of those that count.
Record = dict[str, Any]  # A row of the ledger.


def is_folder(name: str) -> bool:
    if is_url(name) and "*" not in name:
        return ShardFolder(name).manifest_bytes() is not None
    return Path(name, MANIFEST).expanduser().exists()


class StoredDocuments:
    """A shard is fetched and checked when it is first read."""

    def __init__(
        self, name: str, held_out_for: str | None = "--dataset", ledger_files: list[str] | None = None
    ) -> None:
        """Open the folder `name`. Given `ledger_files`, only those files of its ledger, or document list, are read.

        A folder without a validation split is refused, by an error that names the flag `held_out_for`. None allows it.
        """
        self.place = ShardFolder(name)
        manifest = self.place.manifest()
        self.manifest = manifest
        if held_out_for and not manifest.splits["validation"].shards:
            raise CodetuneError(
                f"{self.place} has no validation split. Make it again with `codetune preprocess "
                f"--validation-size 1 --overwrite` and train on that, or pass another {held_out_for}."
            )
        self._ledger_files = ledger_files or manifest.ledger_files
        self._folder = local_files(self.place, manifest, [*manifest.tokenizer_files, *self._ledger_files])
        self.tokenizer = checked_tokenizer(self._folder, manifest)
        self._text = StoredText(self.tokenizer, manifest.shares_pieces)
        self._readers = {split: SplitReader(self._folder, manifest, split) for split in SPLITS}
        self._checked: set[str] = set()

    def records(self, wanted: Any) -> Iterator[Record]:
        """Yield the ledger's rows that match an Arrow expression."""
        for path in self._ledger_files:
            check_file(self._folder, path, self.manifest.files[path])
            yield from read_ledger(self._folder, path).filter(wanted).to_pylist()

    def pieces(self, record: Record) -> list[Piece]:
        """Return the stretches of rows in which the ledger says that a document is stored."""
        pieces = []
        for piece in record["pieces"]:
            shards = self.manifest.splits[record["split"]].shards
            if piece["shard"] >= len(shards) or piece["row"] >= shards[piece["shard"]].rows:
                raise CodetuneError(
                    f"The ledger of {self.place} names rows that it does not have. Get it again."
                )
            self._fetch(shards[piece["shard"]])
            row = self._readers[record["split"]].row(piece["shard"], piece["row"])
            span = slice(piece["start"], piece["start"] + piece["length"])
            pieces.append((row.tokens[span], None if row.mask is None else row.mask[span]))
        return pieces

    def scored_pieces(self) -> list[Piece]:
        """Return the ids and mask of each piece (a document, or its part in one row) of the validation split."""
        for shard in self.manifest.splits["validation"].shards:
            self._fetch(shard)
        rows = ScoredRows(self._folder, self.manifest, self.tokenizer)
        pieces = []
        for row in map(rows.__getitem__, range(len(rows))):
            for start, end in itertools.pairwise(offsets(row.piece_lengths).tolist()):
                pieces.append((row.tokens[start:end], None if row.mask is None else row.mask[start:end]))
        return pieces

    def _fetch(self, shard: Shard) -> None:
        if shard.path not in self._checked:
            folder = local_files(self.place, self.manifest, [shard.path])
            check_shard(folder, self.manifest, shard, fingerprint=False)
            self._checked.add(shard.path)

    def text(self, record: Record) -> str:
        """Return a document's text as it was tokenized, which may be SPy."""
        parts = [ids for ids, _ in self.pieces(record)]
        has_gaps = "fim" in record["changes"] or self.manifest.kind == "gaps"
        return self._text(parts, has_gaps=has_gaps, has_path=bool(record["path"]))

    def words(self, record: Record) -> str:
        """Return a text with the words that the document had before SPy or a chat template, less any system prompt."""
        if self.manifest.kind == "conversations":
            return self._conversation([ids for ids, _ in self.pieces(record)])
        text = self.text(record)
        return words_of(text) if "spy" in record["changes"] else text

    @functools.cached_property
    def _conversation(self) -> StoredConversation:
        return StoredConversation(self.tokenizer)
