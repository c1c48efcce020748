"""Writes one shard."""

from collections.abc import Iterable

import pyarrow as pa

from codetune.buckets import AnyPath
from codetune.files import sha256_of, written_whole
from codetune.shards.manifest import Shard
from codetune.shards.rows import ContentHash, Rows, to_batch

BATCH_TOKENS = 1 << 20  # Keeps a record batch's 32-bit offsets far from their limit, and the writer small.


def shard_path(split: str, number: int) -> str:
    return f"{split}/{number:05d}.arrow"


def write_shard(folder: AnyPath, path: str, schema: pa.Schema, batches: Iterable[Rows]) -> Shard:
    content = ContentHash()
    rows = 0
    tokens = 0
    with written_whole(folder / path) as temporary:
        with pa.ipc.new_file(str(temporary), schema) as file:
            for batch in batches:
                file.write_batch(to_batch(batch))
                content.update(batch)
                rows += len(batch.row_ends) - 1
                tokens += len(batch.tokens)
        return Shard(
            path=path,
            rows=rows,
            tokens=tokens,
            bytes=temporary.stat().st_size,
            sha256=sha256_of(temporary),
            content_sha256=content.hexdigest(),
        )
