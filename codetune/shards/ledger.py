"""The ledger: one row for each document read, kept or not, with where its tokens lie."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from codetune.arrays import Array
from codetune.buckets import AnyPath
from codetune.errors import CodetuneError, first_line
from codetune.files import written_whole
from codetune.shards.manifest import inside
from codetune.shards.upgrade import is_ledger

PIECE = pa.struct({"shard": pa.uint32(), "row": pa.uint32(), "start": pa.uint32(), "length": pa.uint32()})
LEDGER = pa.schema(
    {
        "id": pa.int64(),
        "source": pa.string(),
        "location": pa.string(),
        "repo": pa.string(),
        "path": pa.string(),
        "also_in": pa.list_(pa.struct({"repo": pa.string(), "path": pa.string()})),
        "licenses": pa.list_(pa.string()),
        "language": pa.string(),
        "content_hash": pa.string(),
        "source_bytes": pa.int64(),
        "characters": pa.int64(),
        "changes": pa.list_(pa.string()),
        "dropped": pa.string(),
        "duplicate_of": pa.int64(),
        "split": pa.string(),
        "pieces": pa.list_(PIECE),
        "signature": pa.binary(),
    }
)

_NEVER_NULL = ("id", "source_bytes", "characters")
_MOST_BYTES = 1 << 30
_MOST_ROWS = 1_000_000


def ledger_path(number: int) -> str:
    return f"documents/{number:05d}.parquet"


def write_ledger(path: AnyPath, table: pa.Table) -> None:
    with written_whole(path) as temporary:
        pq.write_table(table.select(LEDGER.names).cast(LEDGER), temporary.absolute(), compression="zstd")


def read_ledger(folder: Path, path: str, columns: list[str] | None = None) -> pa.Table:
    """Read and validate one file of the ledger, by default all columns. Those that an older format lacks are null."""
    try:
        with pq.ParquetFile(inside(folder, path)) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            unpacked_bytes = sum(group.total_byte_size for group in groups)
            if unpacked_bytes > _MOST_BYTES or file.metadata.num_rows > _MOST_ROWS:
                raise ValueError("it is far larger than a part of a ledger")
            stored = file.schema_arrow
            if not is_ledger(stored, LEDGER):
                raise ValueError("its columns are not the ledger's")
            wanted = columns or LEDGER.names
            table = file.read([name for name in wanted if name in stored.names])
        for name in set(wanted) - set(stored.names):
            table = table.append_column(name, pa.nulls(len(table), LEDGER.field(name).type))
        table = table.select(wanted)
        table.validate(full=True)
        if any(table[name].null_count for name in _NEVER_NULL if name in table.column_names):
            raise ValueError("it has nulls")
    except (ValueError, OSError, pa.ArrowException) as error:
        raise CodetuneError(f"{folder / path} is damaged ({first_line(error)}). Get it again.") from error
    return table


def tokens_of(ledger: pa.Table) -> Array:
    """Return how many tokens are stored for each row."""
    pieces = ledger["pieces"].combine_chunks()
    lengths = pc.struct_field(pc.list_flatten(pieces), "length").fill_null(0).to_numpy()
    row_of_piece = pc.list_parent_indices(pieces).to_numpy()
    return np.bincount(row_of_piece, weights=lengths, minlength=len(ledger)).astype(np.int64)
