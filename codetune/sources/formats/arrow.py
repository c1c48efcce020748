"""Arrow files and streams, which is also how `save_to_disk` stores a dataset."""

import io
from collections.abc import Iterator

import pyarrow as pa

from codetune.sources.datafile import DataFile
from codetune.sources.document import Document
from codetune.sources.formats.parquet import BATCH_ROWS, columns_of, documents_of
from codetune.sources.settings import SourceSettings
from codetune.sources.unit import Chunk, in_chunks

_FILE_MAGIC = b"ARROW1"  # Arrow's file format starts with this, and its stream format does not.


def chunks(file: DataFile, settings: SourceSettings) -> Iterator[Chunk]:
    with (
        file.errors_named(),
        pa.memory_map(file.url) if file.is_local else io.BufferedReader(file.open()) as stream,
    ):
        is_stream = stream.read(len(_FILE_MAGIC)) != _FILE_MAGIC
        stream.seek(0)
        reader = pa.ipc.open_stream(stream) if is_stream else pa.ipc.open_file(stream)
        columns = columns_of(reader.schema, file, settings)
        done = 0.0  # The stored bytes read so far, estimated from their size in memory.

        def documents() -> Iterator[Document]:
            nonlocal done
            row = 0
            for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                file.check_expansion(file.size, batch.nbytes)
                batch.validate(full=True)
                for start in range(0, len(batch), BATCH_ROWS):
                    part = batch.slice(start, BATCH_ROWS)
                    done = min(done + part.nbytes, file.size)
                    yield from documents_of(part, columns, file, row + start)
                row += len(batch)

        yield from in_chunks(documents(), columns.layout, lambda: int(done))
