"""CSV and TSV. Every cell is a string, exactly as written: `007` and `null` are code too."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from codetune.errors import CodetuneError
from codetune.sources.columns import Columns, find_columns
from codetune.sources.datafile import DataFile
from codetune.sources.document import Document
from codetune.sources.settings import SourceSettings
from codetune.sources.unit import Chunk, in_chunks

LONGEST_CELL = 64_000_000

_LINES_ABOVE_THE_HEADER = 20
_LONGEST_HEADER = 100_000  # Characters.
_WIDEST_TITLE = 3  # A line with more filled cells is no title, and ends the search for a header.
_CHARACTERS_FOR_DELIMITER = 2000
_LINES_FOR_QUOTES = 2000
_BARE_CELL = re.compile(r"[^\t\r\n]+")
# A quoted cell or a bare one. The sample may end inside the quotes.
_CELL = re.compile(r'("(?:[^"]++|"")*+(?:"(?![^\t\r\n])|(?<=\n)\Z))|([^\t\r\n]+)')
_NEEDS_QUOTES = re.compile(r'[\t\r\n",]')  # Excel quotes for a comma too.
_MAY_NEED_QUOTES = re.compile(r'[\t\r\n",;]')
_DOCSTRING = re.compile(r'"""[^\t\r\n]*"""')
_UNDECODED = re.compile("[\udc80-\udcff]")


def chunks(file: DataFile, settings: SourceSettings) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    with file.text() as (text, stored):
        stream = io.TextIOWrapper(text, "utf-8", "surrogateescape", newline="")
        lines = iter(lambda: stream.readline(LONGEST_CELL + 1), "")
        start = list(itertools.islice(lines, _LINES_ABOVE_THE_HEADER))
        if found := _find_header(start, file, settings):
            header, columns = found
            rest: Iterator[str] = itertools.chain(start[header.line :], lines)
            is_bare_header = '"' not in start[header.line - 1] and not header.dialect["skipinitialspace"]
            if is_bare_header and header.dialect["delimiter"] == "\t" and ".tsv" in file.name.lower():
                # The cells may have been only joined with tabs, and then their quotes are text.
                rest = _with_csv_quoting(rest, file, len(header.names))
            yield from in_chunks(_documents(rest, file, header, columns), columns.layout, stored.tell)


class _HeaderLine(NamedTuple):
    line: int  # Counted from 1.
    names: list[str]
    dialect: dict[str, Any]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


def _find_header(
    lines: list[str], file: DataFile, settings: SourceSettings
) -> tuple[_HeaderLine, Columns] | None:
    """Return the header among a file's first lines with its columns, or None if they are all blank.

    A title may stand above the header, and its one cell may even be a column's usual name. So of the lines that have
    usable columns, the one with the most names wins. If none has, the error raised is that of the first line with
    several names, or else of the first line.
    """
    found = []
    refusals = []
    for number, line in enumerate(lines, 1):
        header = _as_header(number, line[:_LONGEST_HEADER], file)
        if not header.filled:
            continue
        try:
            found.append((header, find_columns(header.names, file.name, settings)))
        except CodetuneError as error:
            refusals.append((header, error))
        is_padded_title = header.filled == 1 and len(header.names) > 1
        if not is_padded_title and (found or header.filled > _WIDEST_TITLE):
            break
    if refusals and not found:
        if _UNDECODED.search("".join(lines)):
            file.undecodable(file.name)  # Raises, unless the user has named the encoding.
        of_several_names = [refusal for refused, refusal in refusals if refused.filled > 1]
        _, first_refusal = refusals[0]
        raise of_several_names[0] if of_several_names else first_refusal
    return max(found, key=lambda pair: pair[0].filled, default=None)


def _as_header(number: int, line: str, file: DataFile) -> _HeaderLine:
    """Read a line as if it were the header, with the delimiter that it seems to use."""
    try:
        unquoted = re.sub(r"""["'\r\n]""", "", line[:_CHARACTERS_FOR_DELIMITER])
        delimiter = csv.Sniffer().sniff(unquoted, ",;\t|").delimiter
    except csv.Error:  # One column.
        delimiter = "\t" if ".tsv" in file.name.lower() else ","
    is_spaced = 0 < line.count(delimiter + " ") == line.count(delimiter)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
    return _HeaderLine(number, [name.strip() for name in next(csv.reader([line], **dialect), [])], dialect)


def _with_csv_quoting(lines: Iterator[str], file: DataFile, width: int) -> Iterator[str]:
    """Yield the lines of a TSV of `width` columns, quoted as the csv module expects.

    A sample from the first quote on shows whether a library quoted the cells, or the quotes are part of their text.
    """
    for line in lines:
        if '"' not in line:
            yield line
            continue
        ahead = [line, *itertools.islice(lines, _LINES_FOR_QUOTES)]
        sample = "".join(ahead)
        rest = itertools.chain(ahead, lines)
        if _quotes_are_text(sample, file):
            yield from _with_cells_quoted(rest, file)
        elif width == 1 and _has_doubled_quotes(sample):
            yield from rest
        else:
            yield from _refusing_joined_rows(rest, file, width)
        return


def _with_cells_quoted(lines: Iterator[str], file: DataFile) -> Iterator[str]:
    """Quote every cell, so that its own quotes stay text. Refuse a cell that opens a quote and does not close it."""
    for line in lines:
        for field in line.split("\t"):
            if field[:1] == '"' and field.count('"') % 2:
                raise _ambiguous(file, field)
        yield _BARE_CELL.sub(lambda cell: '"' + cell[0].replace('"', '""') + '"', line)


def _has_doubled_quotes(sample: str) -> bool:
    """Tell whether quotes are doubled in the middle of a quoted cell, as only a library writes them."""
    return any('""' in cell.strip('"') for cell, _ in _CELL.findall(sample))


def _refusing_joined_rows(lines: Iterator[str], file: DataFile, width: int) -> Iterator[str]:
    """Yield the lines, but refuse a record of several lines if each has `width` cells, and so may be a row itself."""
    in_quotes = False
    for line in lines:
        is_later_line = in_quotes
        if not is_later_line:
            first_line = line
            all_may_be_rows = True
        all_may_be_rows = all_may_be_rows and line.count("\t") == width - 1
        if line.count('"') % 2:
            in_quotes = not in_quotes
        if is_later_line and not in_quotes and all_may_be_rows:
            raise _ambiguous(file, first_line[first_line.index('"') :])
        yield line


def _quotes_are_text(sample: str, file: DataFile) -> bool:
    """Tell whether a sample's quotes belong to its text, and refuse it if that cannot be told.

    A library leaves no quote in a bare (unquoted) cell, and quotes either all cells or only those that need it. A cell
    in triple quotes proves nothing: it may be a docstring, or a library's spelling of a text in quotes.
    """
    cells = _CELL.findall(sample)
    has_bare_cells = any(bare for _, bare in cells)
    has_stray_quote = any('"' in bare for _, bare in cells)
    quoted = [cell for cell, _ in cells if len(cell) > len('""')]
    docstrings = [cell for cell in quoted if _DOCSTRING.fullmatch(cell)]
    needs_quotes = any(_NEEDS_QUOTES.search(cell[1:-1]) for cell in quoted if not _DOCSTRING.fullmatch(cell))
    if has_stray_quote and not needs_quotes:
        return True
    has_needless_quotes = any(
        cell[1:-1].strip() == cell[1:-1] and not _MAY_NEED_QUOTES.search(cell[1:-1]) for cell in quoted
    )
    if has_needless_quotes and has_bare_cells:
        raise _ambiguous(file, quoted[0])
    if not quoted or not has_bare_cells:
        return False
    if needs_quotes and not (has_stray_quote and docstrings):
        return False
    raise _ambiguous(file, (docstrings or quoted)[0])


def _ambiguous(file: DataFile, cell: str) -> CodetuneError:
    return CodetuneError(
        f"{file.name} is ambiguous: the quotes of a cell such as {cell.strip():.40} may be part of its text. "
        "If they are, save it as JSON Lines. If a library or a spreadsheet added them, end its name with .csv."
    )


def _documents(
    lines: Iterator[str], file: DataFile, header: _HeaderLine, columns: Columns
) -> Iterator[Document]:
    """Yield a document for each row under the header. A row of the wrong width, or a repeated header, is dropped."""
    names = header.names
    rows = csv.reader(lines, strict=True, **header.dialect)
    width = len(_trimmed(names))
    while True:
        first_line = header.line + rows.line_num + 1
        try:
            cells = next(rows, None)
        except csv.Error as error:
            # Only a misplaced quote in a one-line record is recoverable. Otherwise the next record's start is unknown.
            if header.line + rows.line_num > first_line or "expected after" not in str(error):
                raise CodetuneError(
                    f"{file.name} is broken in the record at line {first_line} ({error}). Check the quotes there."
                ) from error
            cells = ["?"] * (len(names) + 1)  # One cell too many, so that it is dropped below.
        if cells is None:
            return
        if not any(map(str.strip, cells)):
            continue
        location = f"{file.name}:{first_line}"
        if len(cells) < width or len(_trimmed(cells)) > len(names) or cells == names:
            yield Document(location, dropped="bad_record")
        elif any(not cell.isascii() and _UNDECODED.search(cell) for cell in cells):
            yield file.undecodable(location)
        else:
            yield columns.document(dict(zip(names, cells, strict=False)), location)


def _trimmed(cells: list[str]) -> list[str]:
    """Return a row without the empty cells that a spreadsheet adds on the right."""
    return list(itertools.dropwhile(lambda cell: not cell, reversed(cells)))[::-1]
