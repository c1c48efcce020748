"""Rows of packed tokens as flat arrays, and their form in an Arrow file."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from codetune.arrays import Array


@dataclass(frozen=True)
class Rows:
    """Row `i` is `tokens[row_ends[i]:row_ends[i + 1]]`; `piece_ends` cuts `piece_lengths` in the same way."""

    tokens: Array
    row_ends: Array
    piece_lengths: Array
    piece_ends: Array
    mask: Array | None


def token_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def schema(tokens: np.dtype[Any], masked: bool) -> pa.Schema:
    columns = {"input_ids": pa.from_numpy_dtype(tokens), "seq_lengths": pa.uint32()}
    if masked:
        columns["completion_mask"] = pa.bool_()
    return pa.schema({name: pa.list_(kind) for name, kind in columns.items()})


def to_batch(rows: Rows) -> pa.RecordBatch:
    columns = [(rows.row_ends, rows.tokens), (rows.piece_ends, rows.piece_lengths.astype("<u4"))]
    if rows.mask is not None:
        columns.append((rows.row_ends, rows.mask))
    lists = [pa.ListArray.from_arrays(cuts.astype("<i4"), values) for cuts, values in columns]
    return pa.record_batch(lists, schema=schema(rows.tokens.dtype, masked=rows.mask is not None))


class ContentHash:
    """A hash of a shard's tokens, lengths and masks that does not depend on how Arrow stored them."""

    def __init__(self) -> None:
        self._tokens = hashlib.sha256()
        self._row_lengths = hashlib.sha256()
        self._piece_lengths = hashlib.sha256()
        self._mask = hashlib.sha256()

    def update(self, rows: Rows) -> None:
        self._tokens.update(np.ascontiguousarray(rows.tokens).data)
        self._row_lengths.update(np.diff(rows.row_ends).astype("<u4").data)
        self._piece_lengths.update(rows.piece_lengths.astype("<u4").data)
        if rows.mask is not None:
            self._mask.update(rows.mask.astype("u1").data)

    def hexdigest(self) -> str:
        parts = (self._tokens, self._row_lengths, self._piece_lengths, self._mask)
        return hashlib.sha256(b"".join(part.digest() for part in parts)).hexdigest()
