"""Hands each file of records to the reader of its format."""

from collections.abc import Iterator

from codetune.sources.datafile import DataFile, format_of
from codetune.sources.formats import arrow, delimited, json_records, parquet
from codetune.sources.settings import SourceSettings
from codetune.sources.unit import Chunk

_READERS = {
    "parquet": parquet.chunks,
    "arrow": arrow.chunks,
    "json": json_records.chunks,
    "csv": delimited.chunks,
}


def chunks(files: list[DataFile], settings: SourceSettings) -> Iterator[Chunk]:
    for file in files:
        yield from _READERS[str(format_of(file.name))](file, settings)


def encodings(files: list[DataFile]) -> dict[str, str]:
    return {file.name: file.encoding for file in files if file.encoding != "utf-8"}


def has_text(files: list[DataFile]) -> bool:
    return any(file.is_text for file in files)
