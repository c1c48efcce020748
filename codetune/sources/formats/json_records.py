"""JSON Lines and JSON arrays. Each record is parsed alone, so a bad one costs nothing else."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import orjson

from codetune.errors import CodetuneError
from codetune.sources.columns import Columns, find_columns
from codetune.sources.datafile import DataFile
from codetune.sources.document import Document
from codetune.sources.formats.json_array import elements
from codetune.sources.settings import SourceSettings
from codetune.sources.unit import UNIT_BYTES, Chunk, in_chunks, preloaded_chunk

Numbered = Iterable[tuple[int, bytes | None]]  # Each record's line and text; None for one that is too large.

_RECORDS_FOR_COLUMNS = 200
_SPANS_LINES = re.compile(rb'\s*(?:\[\s*[\[\]{"n]|\{\s*[\r\n])')
_LONE_CR = re.compile(rb"\r\{")


def chunks(file: DataFile, settings: SourceSettings) -> Iterator[Chunk]:
    longest = 6 * settings.max_document_bytes + UNIT_BYTES  # JSON spells a byte in up to six.
    with file.text() as (text, stored):
        if not _SPANS_LINES.match(text.peek(1)):  # `peek` gives the whole buffer, not one byte.
            yield from _of_lines(text, stored, file, longest, settings)
            return
        records = elements(text, file.name, longest)
        if first := list(itertools.islice(records, _RECORDS_FOR_COLUMNS)):
            columns = _columns(first, file, settings)
            documents = _documents(itertools.chain(first, records), file, columns)
            yield from in_chunks(documents, columns.layout, stored.tell)


def _of_lines(
    text: io.BufferedReader, stored: Any, file: DataFile, longest: int, settings: SourceSettings
) -> Iterator[Chunk]:
    """Yield JSON Lines in chunks. A line of over `longest` bytes may be dropped unread, in a chunk of its own.

    For a local, uncompressed UTF-8 file, a chunk is a range that a worker reads. Otherwise it carries its bytes.
    `stored` is the raw file under `text`, and its position measures progress.
    """
    columns = None
    line = 1
    reported = 0  # The stored bytes that earlier chunks account for.
    ends_by_cr = _LONE_CR.search(text.peek(1))
    in_ranges = file.is_plain and not ends_by_cr
    offset = text.tell() if in_ranges else 0
    for block, skipped_bytes in _blocks(_AnyNewline(text) if ends_by_cr else text, longest):
        stored_size = stored.tell() - reported
        reported = stored.tell()
        if block and not block.isspace():
            if columns is None:
                columns = _columns(_lines(block, first=1), file, settings)
            if in_ranges:
                read = partial(_read_range, file, offset, len(block), columns, line)
                yield Chunk(read, len(block), columns.layout)
            else:
                yield Chunk(partial(_parse, block, file, columns, line), stored_size, columns.layout)
        line += block.count(b"\n")
        offset += len(block) + skipped_bytes
        if skipped_bytes:
            yield preloaded_chunk([Document(f"{file.name}:{line}", dropped="too_large")], 0, None)
            line += 1


class _AnyNewline:
    """A stream in which a lone CR also ends a line."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._text = io.TextIOWrapper(stream, "latin-1")

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode("latin-1")

    def readline(self, size: int) -> bytes:
        return self._text.readline(size).encode("latin-1")


def _blocks(stream: io.BufferedReader | _AnyNewline, longest_line: int) -> Iterator[tuple[bytes, int]]:
    """Yield runs of whole lines, each with the size of an overlong line after it that was skipped, or else 0."""
    while block := stream.read(UNIT_BYTES):
        rest = stream.readline(longest_line)  # Of the line in which the block ends.
        skipped = 0
        if len(rest) == longest_line and not rest.endswith(b"\n"):
            last_line_start = block.rfind(b"\n") + 1
            skipped = len(block) - last_line_start + len(rest)
            block = block[:last_line_start]
            while not rest.endswith(b"\n") and (rest := stream.readline(UNIT_BYTES)):
                skipped += len(rest)
            rest = b""
        yield block + rest, skipped


def _lines(block: bytes, first: int) -> Numbered:
    lines = block.splitlines() if b"\r" in block else block.split(b"\n")
    return ((number, line) for number, line in enumerate(lines, first) if line and not line.isspace())


def _record(text: bytes) -> dict[str, Any] | None:
    """Parse a record. The result is None unless it is a JSON object."""
    try:
        record = orjson.loads(text)
    except orjson.JSONDecodeError:
        try:  # Python's own json writes NaN, and files that were joined have a BOM inside.
            record = orjson.loads(orjson.dumps(json.loads(text.removeprefix(codecs.BOM_UTF8).decode())))
        except (ValueError, TypeError, RecursionError):
            return None
    return record if isinstance(record, dict) else None


def _columns(numbered: Numbered, file: DataFile, settings: SourceSettings) -> Columns:
    """Decide what each column is for, from the keys of a file's first records."""
    parsed = filter(None, (_record(text) for _, text in numbered if text))
    records = list(itertools.islice(parsed, _RECORDS_FOR_COLUMNS))
    if len(records) == 1 and _is_whole_table(records[0]):
        raise CodetuneError(
            f"{file.name} holds a whole table in one object. Save a record on each line, "
            "in pandas with to_json(orient='records', lines=True)."
        )
    if names := dict.fromkeys(name for record in records for name in record):
        lists = {name for record in records for name, value in record.items() if isinstance(value, list)}
        return find_columns(map(str, names), file.name, settings, lists)
    raise CodetuneError(
        f"{file.name} does not start with JSON objects in Unicode, one on each line or in an array. "
        "Check how it was saved, and its --encoding."
    )


def _is_whole_table(record: dict[str, Any]) -> bool:
    """Tell whether pandas saved a table as one object: by column, by index, or with the rows under `data`."""
    inner = [value for value in record.values() if isinstance(value, dict)]
    if inner and len(inner) == len(record):
        return any(all(key.isdigit() for key in keys) for keys in (record, inner[0]))
    return "data" in record and not record.keys().isdisjoint(("columns", "schema"))


def _read_range(
    file: DataFile, offset: int, size: int, columns: Columns, first_line: int
) -> Iterator[Document]:
    with file.errors_named(), io.BufferedReader(file.open()) as stream:
        stream.seek(offset)
        return _parse(stream.read(size), file, columns, first_line)


def _parse(block: bytes, file: DataFile, columns: Columns, first_line: int) -> Iterator[Document]:
    return _documents(_lines(block, first_line), file, columns)


def _documents(numbered: Numbered, file: DataFile, columns: Columns) -> Iterator[Document]:
    for number, text in numbered:
        location = f"{file.name}:{number}"
        if text is None:
            yield Document(location, dropped="too_large")
        elif (record := _record(text)) is not None:
            yield columns.document(record, location)
        elif _is_utf8(text):
            yield Document(location, dropped="bad_record")
        else:
            yield file.undecodable(location)


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return error.end == len(text)  # A record that was cut short may end in half a character.
    return True
