"""Parquet files, cut at row groups. Only the columns that matter are fetched."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from codetune.sources.columns import Columns, find_columns
from codetune.sources.datafile import DataFile
from codetune.sources.document import Document
from codetune.sources.settings import SourceSettings
from codetune.sources.unit import UNIT_BYTES, UNIT_DOCUMENTS, Chunk, in_chunks

_LARGEST_GROUP = 8 * UNIT_BYTES  # A larger row group is read here in parts, so that all workers share it.
_MOST_ROWS = 8 * UNIT_DOCUMENTS  # So is one with more rows.
# One request may fetch this many times the wanted bytes, and this many bytes more.
_OVERFETCH_FACTOR = 1.5
_OVERFETCH_BYTES = 1 << 20
BATCH_ROWS = 64


def chunks(file: DataFile, settings: SourceSettings) -> Iterator[Chunk]:
    """Yield a chunk for each run of row groups, which a worker reads. A large run, or one on the web, is read here."""
    with file.errors_named():
        metadata = _metadata(file)
        columns = columns_of(metadata.schema.to_arrow_schema(), file, settings)
        first_row = 0
        for groups, rows, size in _runs(file, metadata):
            stored = file.size * rows // max(metadata.num_rows, 1)  # These rows' share of the file.
            if size <= _LARGEST_GROUP and rows <= _MOST_ROWS and not file.is_on_the_web:
                read = functools.partial(_read, file, columns, groups, first_row)
                yield Chunk(read, stored, columns.layout)
            else:
                documents = _read(file, columns, groups, first_row, whole=False)
                for part in in_chunks(documents, columns.layout, position=lambda: 0):
                    rows_in_part = len(list(part.read()))
                    yield replace(part, size=stored * rows_in_part // rows)
            first_row += rows


def _runs(file: DataFile, metadata: pq.FileMetaData) -> Iterator[tuple[list[int], int, int]]:
    """Yield runs of row groups of about a unit's size, each as its groups' numbers, its rows and its expanded bytes."""
    groups: list[int] = []
    rows = size = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        file.check_expansion(file.size, group.total_byte_size)
        groups.append(number)
        rows += group.num_rows
        size += group.total_byte_size
        if size >= UNIT_BYTES or rows >= UNIT_DOCUMENTS or number + 1 == metadata.num_row_groups:
            yield groups, rows, size
            groups = []
            rows = size = 0


def columns_of(schema: pa.Schema, file: DataFile, settings: SourceSettings) -> Columns:
    lists = [
        field.name for field in schema if pa.types.is_list(field.type) or pa.types.is_large_list(field.type)
    ]
    return find_columns(schema.names, file.name, settings, lists)


def documents_of(
    batch: pa.RecordBatch, columns: Columns, file: DataFile, first_row: int
) -> Iterator[Document]:
    for number, record in enumerate(batch.select(columns.names).to_pylist(), first_row + 1):
        yield columns.document(_without_nulls(record), f"{file.name}:{number}")


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the fields of all the others, which must not end up in a tool call."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _metadata(file: DataFile) -> pq.FileMetaData:
    return _read_metadata(file) if file.is_local else _remote_metadata(file)


def _read_metadata(file: DataFile) -> pq.FileMetaData:
    with file.open() as stream:
        return pq.read_metadata(stream)


_remote_metadata = functools.lru_cache(2)(_read_metadata)  # Or each unit would fetch the footer again.


def _read(
    file: DataFile, columns: Columns, groups: list[int], first_row: int, whole: bool = True
) -> Iterator[Document]:
    """Yield the documents in some row groups. With `whole` these are fetched at once, and otherwise as needed."""
    with file.errors_named(), file.open() as stream:
        if whole and not file.is_local and (span := _span(_metadata(file), columns, groups)):
            stream.prefetch(*span)
        reading = {"pre_buffer": True} if whole else {"pre_buffer": False, "buffer_size": UNIT_BYTES}
        reader = pq.ParquetFile(stream, metadata=_metadata(file), **reading)
        for batch in reader.iter_batches(BATCH_ROWS, groups, columns.names, use_threads=False):
            yield from documents_of(batch, columns, file, first_row)
            first_row += len(batch)


def _span(metadata: pq.FileMetaData, columns: Columns, groups: list[int]) -> tuple[int, int] | None:
    """Return one range of bytes that holds all the wanted columns, since the Hub limits requests.

    The result is None if that range would be mostly other columns.
    """
    ranges = [
        (column.dictionary_page_offset or column.data_page_offset, column.total_compressed_size)
        for group in map(metadata.row_group, groups)
        for column in map(group.column, range(group.num_columns))
        if any(f"{column.path_in_schema}.".startswith(f"{name}.") for name in columns.names)
    ]
    start = min(offset for offset, _ in ranges)
    end = max(offset + size for offset, size in ranges)
    wanted_bytes = sum(size for _, size in ranges)
    return (start, end) if end - start <= _OVERFETCH_FACTOR * wanted_bytes + _OVERFETCH_BYTES else None
