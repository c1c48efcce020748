"""Temporary files between the phases. Each is written atomically, and ends with a checksum of the rest."""

from dataclasses import dataclass

import pyarrow as pa
import xxhash

from codetune.arrays import Array
from codetune.buckets import AnyPath, RemotePath
from codetune.errors import CodetuneError
from codetune.files import entries_of, written_whole
from codetune.preprocess.ambiguity import Consents
from codetune.preprocess.recipe import Recipe
from codetune.shards.ledger import LEDGER

SCRATCH_FORMAT = 2  # Raise it with any change to these files, so that older unfinished work is begun again.
CHECKSUM_BYTES = 8

# What the map phase knows of a document: the ledger's columns that need no plan, then what the plan needs.
RECORDS = pa.schema(
    [
        *(field for field in LEDGER if field.name not in ("id", "duplicate_of", "split", "pieces")),
        ("key", pa.uint64()),  # The first bytes of the curated text's SHA-256: equal for copies.
        ("validation_draw", pa.float64()),  # Held out if it is low; see ALWAYS and NEVER.
        ("sampled", pa.bool_()),
        ("is_code", pa.bool_()),  # In a programming language, so that its score says something.
        ("whole_tokens", pa.uint32()),  # Of a conversation, before it is dropped or cut for its length.
        ("spells_control", pa.bool_()),  # It opens or closes with a control token's spelling.
        ("opted_out_by", pa.list_(pa.string())),  # The hashes of the names that it was dropped for.
        ("forgotten_name", pa.uint64()),  # The hash by which a model would know it, if it has opted out.
        ("repo_key", pa.uint64()),  # These two only with --repo-context.
        ("stored_bytes", pa.uint32()),
        ("lengths", pa.list_(pa.uint32())),  # Of the token sequences that it became; usually one.
        ("tokens", pa.uint32()),
        ("plain_tokens", pa.uint32()),  # What it would take without rewriting; 0 outside a sample.
    ]
)


@dataclass(frozen=True)
class Scratch:
    folder: AnyPath

    @property
    def tokenizer(self) -> AnyPath:
        return self.folder / "tokenizer"

    @property
    def exclusions(self) -> AnyPath:
        return self.folder / "exclusions"

    @property
    def staged(self) -> AnyPath:
        """Return where workers write shards and the ledger. Only the holder of the lock moves them into the folder."""
        return self.folder / "staged"

    def records(self, unit: int) -> AnyPath:
        return self.folder / "units" / f"{unit}.records"

    def tokens(self, unit: int) -> AnyPath:
        return self.folder / "units" / f"{unit}.tokens"

    def mask(self, unit: int) -> AnyPath:
        return self.folder / "units" / f"{unit}.mask"

    def placements(self, split: str, number: int) -> AnyPath:
        return self.folder / "packed" / f"{split}-{number}.pieces"

    def packed(self, split: str, number: int) -> AnyPath:
        return self.folder / "packed" / f"{split}-{number}.json"

    def write_records(self, unit: int, records: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, RECORDS) as file:
            file.write_table(records)
        write_checked(self.records(unit), memoryview(sink.getvalue()))

    def read_records(self, unit: int) -> pa.Table:
        return pa.ipc.open_file(pa.py_buffer(read_checked(self.records(unit)))).read_all()

    def finished(self) -> set[AnyPath]:
        """Return the files that the map and pack phases have written. A bucket lists them sooner than it finds each."""
        return {*entries_of(self.folder / "units"), *entries_of(self.folder / "packed")}

    def discard_damaged(self) -> None:
        """Delete the files that fail their checksum, so that they are made again."""
        # In a bucket, an object is whole or absent, and reading all would take hours.
        if isinstance(self.folder, RemotePath):
            return
        for path in self.finished():
            if _payload(path) is None:
                path.unlink(missing_ok=True)


@dataclass(frozen=True)
class WorkerContext:
    """What is pickled to each task. A worker also reads the tokenizer and the exclusions in `scratch`."""

    recipe: Recipe
    kind: str
    out: AnyPath
    scratch: Scratch
    vocab_size: int
    bos: tuple[int, ...]  # The ids that open each piece of code.
    eos: int
    template_name: str | None  # For conversations.
    first_idiom: int | None
    fast: bool
    is_update: bool  # With --previous.
    consents: Consents


def write_array(path: AnyPath, values: Array) -> None:
    write_checked(path, values.data)


def write_checked(path: AnyPath, data: bytes | memoryview) -> None:
    with written_whole(path) as temporary, temporary.open("wb") as file:
        file.write(data)
        file.write(xxhash.xxh3_64_digest(data))


def read_checked(path: AnyPath) -> memoryview:
    data = _payload(path)
    if data is None:
        path.unlink(missing_ok=True)
        raise CodetuneError(f"{path} was damaged or deleted. Run the same command again to redo that part.")
    return data


def _payload(path: AnyPath) -> memoryview | None:
    """Return a file's content without its checksum, or None if it is missing or damaged."""
    try:
        data = memoryview(path.read_bytes())
    except FileNotFoundError:
        return None
    payload = data[:-CHECKSUM_BYTES]
    return payload if xxhash.xxh3_64_digest(payload) == data[-CHECKSUM_BYTES:] else None
