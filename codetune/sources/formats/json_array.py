"""Cuts a JSON array, or objects that each span lines, into records without holding the file or parsing them.

A streaming parser such as ijson would stop at the first bad record, and lose all that follow it.
"""

import io
import re
from collections.abc import Iterator

from codetune.errors import CodetuneError

_BLOCK = 1 << 20
_DEPTH_CHANGES = {b"[": 1, b"{": 1, b"]": -1, b"}": -1}
_MARK = re.compile(rb'["\[\]{},]')
_STRING_BODY = re.compile(rb'(?:[^"\\\n]++|\\.)*+', re.DOTALL)


def elements(stream: io.BufferedReader, name: str, longest: int) -> Iterator[tuple[int, bytes | None]]:
    """Yield each record's line number and text. The text is None if it outgrew `longest` bytes. `name` is the file's.

    The scan jumps from one mark (a quote, a bracket or a comma) to the next, and keeps count of the depth.
    """
    is_array = stream.peek(1).lstrip().startswith(b"[")
    depth_between_records = 1 if is_array else 0
    depth = 0
    line = 1  # The line at `start`.
    start = 0  # Where the current record starts in `buffer`.
    position = 0  # How far `buffer` has been scanned.
    buffer = b""
    in_string = False
    is_cut = False  # Whether the current record is too long, so that its beginning was discarded.
    is_closed = False  # Whether the array has ended.

    def take(end: int) -> Iterator[tuple[int, bytes | None]]:
        """Yield the record from `start` to `end`, unless it is blank, and start the next at `position`."""
        nonlocal line, start, is_cut
        text = buffer[start:end]
        if is_cut or text.strip():
            blank_lines = text.count(b"\n", 0, len(text) - len(text.lstrip()))
            yield line + blank_lines, None if is_cut else text
        line = line + text.count(b"\n")
        start = position
        is_cut = False

    while block := stream.read(_BLOCK):
        if position - start > longest:
            line = line + buffer.count(b"\n", start, position)
            start = position
            is_cut = True
        buffer = buffer[start:] + block
        position = position - start
        start = 0
        while position < len(buffer):
            if in_string:  # A line break ends it too, so that a stray quote spoils no more than its line.
                position = _STRING_BODY.match(buffer, position).end()  # type: ignore[union-attr]
                if buffer[position : position + 1] in (b"", b"\\"):  # The string goes on in the next block.
                    break
                position = position + 1
                in_string = False
            found = _MARK.search(buffer, position)
            mark = found[0] if found else b""
            position = found.end() if found else len(buffer)
            if mark and is_closed:
                raise CodetuneError(
                    f"{name} goes on after its array ends at line {line}. Save one array, or an object on each line."
                )
            in_string = mark == b'"'
            depth += _DEPTH_CHANGES.get(mark, 0)
            ends_array = is_array and bool(mark) and depth == 0
            if ends_array or (mark in (b",", b"[") and depth == depth_between_records):
                is_closed = ends_array
                yield from take(position - 1)
            elif mark == b"}" and not depth:  # Without an array, a record ends at its closing brace.
                yield from take(position)
    if depth or in_string:
        line += buffer.count(b"\n", start, len(buffer) - len(buffer[start:].lstrip()))
        raise CodetuneError(
            f"{name} ends inside the record at line {line}. Mend its brackets, or get it again."
        )
