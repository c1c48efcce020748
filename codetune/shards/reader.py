"""Reads rows by number, straight from memory-mapped shards."""

import bisect
import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from codetune.arrays import Array, offsets
from codetune.errors import CodetuneError, first_line
from codetune.shards.manifest import Manifest, Shard, inside
from codetune.shards.rows import Rows, schema, token_type

MAPPED_SHARDS = 1024  # A map holds no file descriptor, but Linux allows a process only 65,530 of them.
_DATA_BUFFER = 1  # An Arrow array's first buffer marks its nulls, and its second holds the values.


@dataclass(frozen=True)
class Row:
    """Sequences, called pieces, that are packed end to end. `mask` marks the trained tokens, and None means all."""

    tokens: Array
    piece_lengths: Array
    mask: Array | None


class SplitReader:
    """One split's rows, numbered across its shards."""

    def __init__(self, folder: Path, manifest: Manifest, split: str) -> None:
        self._folder = folder
        self._manifest = manifest
        self._shards = manifest.splits[split].shards
        self._starts = [0, *itertools.accumulate(shard.rows for shard in self._shards)]
        self._mapped = functools.lru_cache(MAPPED_SHARDS)(self._map)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> Row:
        if not 0 <= number < len(self):
            raise IndexError(number)
        shard = bisect.bisect_right(self._starts, number) - 1
        return self.row(shard, number - self._starts[shard])

    def require(self, number: int) -> None:
        """Open the shard that holds a row."""
        self._mapped(bisect.bisect_right(self._starts, number) - 1)

    def row(self, shard: int, number: int) -> Row:
        """Return a row by its number within one shard."""
        batch_starts, batches = self._mapped(shard)
        index = bisect.bisect_right(batch_starts, number) - 1
        batch = batches[index]
        rows = batch.rows
        in_batch = number - batch_starts[index]
        start, end = rows.row_ends[in_batch : in_batch + 2].tolist()
        pieces = rows.piece_lengths[rows.piece_ends[in_batch] : rows.piece_ends[in_batch + 1]]
        return Row(rows.tokens[start:end], pieces, batch.mask(start, end))

    def _map(self, shard: int) -> tuple[list[int], list["MappedBatch"]]:
        """Map a shard. Return the number of each batch's first row, followed by the total, and the batches."""
        batches = map_shard(self._folder, self._manifest, self._shards[shard])
        return [0, *itertools.accumulate(len(batch.rows.row_ends) - 1 for batch in batches)], batches


@dataclass(frozen=True)
class MappedBatch:
    """A record batch whose mask stays in Arrow's bits, in the map, until a part of it is needed."""

    rows: Rows
    mask_bits: Array | None

    def mask(self, start: int, end: int) -> Array | None:
        if self.mask_bits is None:
            return None
        bits = np.unpackbits(self.mask_bits[start // 8 : (end + 7) // 8], bitorder="little")
        return bits[start % 8 : start % 8 + end - start].view(bool)


def map_shard(folder: Path, manifest: Manifest, shard: Shard) -> list[MappedBatch]:
    """Map a shard, and check its layout against the manifest. The ids are left for `verify` to read."""
    expected = schema(token_type(manifest.tokenizer.vocab_size), masked=manifest.kind != "code")
    try:
        with pa.memory_map(str(inside(folder, shard.path))) as file:
            reader = pa.ipc.open_file(file)
            if not reader.schema.equals(expected):
                raise ValueError("its columns are not those of this folder")
            batches = [
                _view(reader.get_batch(index), manifest.seq_length)
                for index in range(reader.num_record_batches)
            ]
        rows = sum(len(batch.rows.row_ends) - 1 for batch in batches)
        tokens = sum(len(batch.rows.tokens) for batch in batches)
        if rows != shard.rows or tokens != shard.tokens:
            raise ValueError("its rows or tokens are not as many as the manifest says")
    except (ValueError, OSError, pa.ArrowException) as error:
        raise CodetuneError(
            f"{folder / shard.path} is damaged ({first_line(error)}). Get it again."
        ) from error
    return batches


def _view(batch: pa.RecordBatch, seq_length: int) -> MappedBatch:
    """Return a batch as NumPy views of its memory, or raise ValueError if its layout is wrong.

    Each row has its tokens, the lengths of the pieces that are packed into it, and perhaps a mask bit for each token.
    """
    batch.validate(full=True)
    if any(column.null_count or column.values.null_count for column in batch.columns):
        raise ValueError("it has nulls")
    row_ends, tokens = _list_view(batch.column("input_ids"))
    piece_ends, piece_lengths = _list_view(batch.column("seq_lengths"))
    if not piece_lengths.all() or not np.array_equal(offsets(piece_lengths)[piece_ends], row_ends):
        raise ValueError("a row's pieces do not add up to its length")
    if not all(0 < length <= seq_length for length in np.unique(np.diff(row_ends))):
        raise ValueError("a row is empty or longer than seq_length")
    bits = None
    if "completion_mask" in batch.schema.names:
        mask = batch.column("completion_mask")
        if not np.array_equal(_numbers(mask.offsets), row_ends):
            raise ValueError("a row's mask is not as long as the row")
        bits = np.frombuffer(mask.values.buffers()[_DATA_BUFFER], np.uint8)
    return MappedBatch(Rows(tokens, row_ends, piece_lengths, piece_ends, mask=None), bits)


def _list_view(column: pa.ListArray) -> tuple[Array, Array]:
    """Return a column of lists as its offsets and its flat values, without a copy."""
    offsets = _numbers(column.offsets)
    values = _numbers(column.values)
    if offsets[0] != 0 or offsets[-1] != len(values):
        raise ValueError("its offsets do not span its values")
    return offsets, values


def _numbers(array: pa.Array) -> Array:
    return np.frombuffer(array.buffers()[_DATA_BUFFER] or b"", str(array.type), len(array))
