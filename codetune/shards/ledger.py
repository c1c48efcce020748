"""The ledger: one row for each document read, kept or not, with where its tokens lie."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from codetune.files import written_whole

PIECE = pa.struct({"shard": pa.uint32(), "row": pa.uint32(), "start": pa.uint32(), "length": pa.uint32()})
LEDGER = pa.schema(
    {
        "id": pa.int64(),
        "source": pa.string(),
        "location": pa.string(),
        "repo": pa.string(),
        "path": pa.string(),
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
    }
)


def ledger_path(number: int) -> str:
    return f"documents/{number:05d}.parquet"


def write_ledger(path: Path, table: pa.Table) -> None:
    with written_whole(path) as temporary:
        pq.write_table(table.select(LEDGER.names).cast(LEDGER), temporary, compression="zstd")
