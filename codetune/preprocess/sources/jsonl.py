"""JSON Lines. Each line is parsed alone, so one bad record or a field that changes type costs nothing else."""

import codecs
import io
import itertools
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import orjson

from codetune.errors import CodetuneError
from codetune.preprocess.document import Document
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources.columns import Columns, find_columns
from codetune.preprocess.sources.datafile import DataFile
from codetune.preprocess.sources.unit import UNIT_BYTES, Chunk, fed

_RECORDS_FOR_COLUMNS = 200


def chunks(file: DataFile, settings: PreprocessSettings) -> Iterator[Chunk]:
    columns, line, offset = None, 1, 0
    with file.errors_named(), io.BufferedReader(file.open(), UNIT_BYTES // 8) as stream:
        for block, skipped in _blocks(stream, 6 * settings.max_document_bytes + UNIT_BYTES):
            if block.strip():
                columns = columns or _columns(block, file, settings)
                if file.is_local:
                    yield Chunk(partial(_read_range, file, offset, len(block), columns, line), len(block))
                else:
                    yield Chunk(partial(_parse, block, file.name, columns, line), len(block))
            line, offset = line + block.count(b"\n"), offset + len(block) + skipped
            if skipped:
                yield fed([Document(f"{file.name}:{line}", dropped="too_large")], skipped)
                line += 1


def _blocks(stream: IO[bytes], longest_line: int) -> Iterator[tuple[bytes, int]]:
    """Runs of whole lines, each with the size of an overlong line after it that was passed over unread, or 0."""
    while block := stream.read(UNIT_BYTES):
        rest, skipped = stream.readline(longest_line), 0
        if len(rest) == longest_line and not rest.endswith(b"\n"):
            whole = block.rfind(b"\n") + 1
            block, skipped = block[:whole], len(block) - whole + len(rest)
            while not rest.endswith(b"\n") and (rest := stream.readline(UNIT_BYTES)):
                skipped += len(rest)
            rest = b""
        yield block + rest, skipped


def _records(block: bytes, first_line: int) -> Iterator[tuple[int, dict[str, Any] | None]]:
    for number, line in enumerate(block.split(b"\n"), first_line):
        if line and not line.isspace():
            try:
                record = orjson.loads(line.removeprefix(codecs.BOM_UTF8))
            except orjson.JSONDecodeError:
                record = None
            yield number, record if isinstance(record, dict) else None


def _columns(block: bytes, file: DataFile, settings: PreprocessSettings) -> Columns:
    records = itertools.islice((record for _, record in _records(block, 1) if record), _RECORDS_FOR_COLUMNS)
    if names := dict.fromkeys(name for record in records for name in record):
        return find_columns(names, file.name, settings)
    raise CodetuneError(
        f"{file.name} does not start with JSON objects, one on each line. Check how it was saved."
    )


def _read_range(
    file: DataFile, offset: int, size: int, columns: Columns, first_line: int
) -> Iterator[Document]:
    with file.errors_named(), file.open() as stream:
        stream.seek(offset)
        return _parse(stream.read(size), file.name, columns, first_line)


def _parse(block: bytes, name: str, columns: Columns, first_line: int) -> Iterator[Document]:
    for number, record in _records(block, first_line):
        location = f"{name}:{number}"
        yield (
            Document(location, dropped="bad_record") if record is None else columns.document(record, location)
        )
