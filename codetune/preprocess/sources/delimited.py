"""CSV and TSV. Every cell is a string, exactly as written: `007` and `null` are code too."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

from codetune.errors import CodetuneError
from codetune.preprocess.document import Document
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources.columns import Columns, find_columns
from codetune.preprocess.sources.datafile import DataFile
from codetune.preprocess.sources.unit import Chunk, in_chunks

LONGEST_CELL = 64_000_000

_LINES_ABOVE_THE_HEADER = 20
_UNDECODED = re.compile("[\udc80-\udcff]")


def chunks(file: DataFile, settings: PreprocessSettings) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    with file.text() as (text, stored):
        stream = io.TextIOWrapper(text, "utf-8", "surrogateescape", newline="")
        lines = iter(lambda: stream.readline(LONGEST_CELL + 1), "")
        if found := _find_header(lines, file, settings):
            yield from in_chunks(_documents(lines, file, *found), found[0].kind, stored.tell)


def _find_header(
    lines: Iterator[str], file: DataFile, settings: PreprocessSettings
) -> tuple[Columns, list[str], str, int] | None:
    """The first line that names our columns, with its delimiter and number. A title may stand above it."""
    refusals = []
    for number, line in enumerate(itertools.islice(lines, _LINES_ABOVE_THE_HEADER), 1):
        try:
            delimiter = (
                csv.Sniffer()
                .sniff(line[:2000].strip("\r\n").replace('"', "").replace("'", ""), ",;\t|")
                .delimiter
            )
        except csv.Error:  # One column.
            delimiter = "\t" if ".tsv" in file.name.lower() else ","
        names = [
            name.strip()
            for name in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
        ]
        if any(names):
            try:
                return find_columns(names, file.name, settings), names, delimiter, number
            except CodetuneError as error:
                refusals.append((sum(map(bool, names)), error))
                if refusals[-1][0] > 2:  # No title has that many cells.
                    break
    if refusals:
        raise next((error for cells, error in refusals if cells > 1), refusals[0][1])
    return None


def _documents(
    lines: Iterator[str], file: DataFile, columns: Columns, names: list[str], delimiter: str, above: int
) -> Iterator[Document]:
    rows, width = csv.reader(lines, delimiter=delimiter, strict=True), len(_trimmed(names))
    while True:
        first = above + rows.line_num + 1
        try:
            cells = next(rows, None)
        except csv.Error as error:
            # In a cell of several lines nobody can tell where the next record starts.
            if above + rows.line_num > first or "expected after" not in str(error):
                raise CodetuneError(
                    f"{file.name} is broken in the record at line {first} ({error}). Check the quotes there."
                ) from error
            cells = ["?"] * (len(names) + 1)
        if cells is None:
            return
        if not any(map(str.strip, cells)):
            continue
        location = f"{file.name}:{first}"
        if len(cells) < width or len(_trimmed(cells)) > len(names) or cells == names:
            yield Document(location, dropped="bad_record")
        elif any(not cell.isascii() and _UNDECODED.search(cell) for cell in cells):
            yield Document(location, dropped="undecodable")
        else:
            yield columns.document(dict(zip(names, cells, strict=False)), location)


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet adds on the right."""
    return list(itertools.dropwhile(lambda cell: not cell, reversed(cells)))[::-1]
