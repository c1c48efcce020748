"""Files of records: hands each to the reader of its format."""

from collections.abc import Iterator

from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources import jsonl, parquet
from codetune.preprocess.sources.datafile import DataFile, format_of
from codetune.preprocess.sources.unit import Chunk

_READERS = {"parquet": parquet.chunks, "json": jsonl.chunks}


def chunks(files: list[DataFile], settings: PreprocessSettings) -> Iterator[Chunk]:
    for file in files:
        yield from _READERS[str(format_of(file.name))](file, settings)
