"""SPy to Python: cuts the text into statements, spells each, lays them out, and checks that the result parses."""

import bisect
import contextlib
import io
import itertools
import re
import tokenize
from dataclasses import dataclass
from typing import NamedTuple

from codetune.spy import grammar
from codetune.spy.grammar import BLOCK_END, BLOCK_START, LINE_SEP, SIMPLE_STATEMENTS, depth_change
from codetune.spy.layout import OutputLine, lay_out
from codetune.spy.literals import Lifted, lift, literal_count, restore
from codetune.spy.spacing import python_line
from codetune.spy.syntax import MAX_CHARACTERS, SourceError, check_syntax, check_text, count_lines, error_at

MAX_DEPTH = 200  # Of blocks. Python itself stops at 100.

_ROOM = 8  # SPy has fewer tokens than its Python, but up to this many times the characters.
BOUNDARY = re.compile(rf"({LINE_SEP}|{BLOCK_START}|{BLOCK_END}|(?:<async_keyword>)?<[a-z_]+_stmt>|#\r?\n?)")
_KNOWN = "|".join([*grammar.PLACEHOLDERS, "<notin>", "<isnot>"]).replace("<", "").replace(">", "")
VALID = re.compile(rf"(?:[^<>;\\$?`!#\x00-\x1f\x7f]++|<(?:{_KNOWN})>|#(?:\r?\n)?)*+")
_NAMES = {"\n": "a line break", "\r": "a line break", "\t": "a tab"}


@dataclass(frozen=True)
class Decoded:
    python: str
    problem: str | None  # Where and why the text stops being SPy; None if all of it was decoded.

    @property
    def is_complete(self) -> bool:
        return self.problem is None


class _Fault(NamedTuple):
    offset: int  # In the skeleton.
    reason: str


class _FaultError(Exception):
    """The text stops being SPy. The arguments are the fields of a `_Fault`."""


def decode(text: str) -> str:
    """Return the Python program that an SPy text stands for. Raises a ValueError, with a position, if there is none."""
    python, error = _decode(text)
    if error:
        raise error
    return python


def decode_leniently(text: str) -> Decoded:
    """Decode a model's output up to and including the first statement that is cut short or wrong."""
    python, error = _decode(text)
    return Decoded(python, str(error) if error else None)


def _decode(text: str) -> tuple[str, SourceError | None]:
    """Return the Python up to and including the first faulty statement, and the error if there is one."""
    text = text.removeprefix("\ufeff")
    try:
        check_text(text, _ROOM * MAX_CHARACTERS)
    except SourceError as error:
        if "null" not in error.reason:
            return "", error
        python, _ = _decode(text[: text.index("\0")])  # What comes before a null can still be decoded.
        return python, error
    lifted = lift(text)
    literals = [*lifted.literals, lifted.unclosed.rstrip("\r\n")]
    lines: list[OutputLine] = []
    fault: _Fault | None = None
    try:
        _read_statements(lifted, lines)
    except _FaultError as found:
        fault = _Fault(*found.args)
    pieces = lay_out(lines, literals)
    python = restore("".join(pieces), literals)
    try:
        check_syntax(python, 2 * MAX_CHARACTERS)
    except SourceError as error:
        index = _piece_at_line(pieces, literals, error.line)
        # Of two faults the earlier is reported. A fault from `_read_statements` counts as one in the last line.
        if not fault or index < len(lines) - 1:
            fault = _Fault(lines[index].offset, f"this statement is not valid: {error.reason}")
            python = restore("".join(pieces[: index + 1]), literals)
    python = _without_false_coding_line(python)
    if fault is None:
        return python, None
    before_fault = restore(lifted.skeleton[: fault.offset], literals)
    return python, error_at(text, len(before_fault), fault.reason)


def _without_false_coding_line(python: str) -> str:
    """Push a comment such as `# Huffman coding: ...` out of the first two lines, where it would name an encoding."""
    lines = python.split("\n", 2)
    if not python.startswith("#") or not any(line.startswith("#") and "coding" in line for line in lines[:2]):
        return python
    # The comment stays if it names an encoding in which the text can be written.
    with contextlib.suppress(SyntaxError, LookupError, UnicodeError):
        encoding, _ = tokenize.detect_encoding(io.BytesIO("\n".join(lines[:2]).encode()).readline)
        if python.encode(encoding).startswith(b"#"):
            return python
    return "\n\n" + python if "coding" in lines[0] else python.replace("\n", "\n\n", 1)


def _read_statements(lifted: Lifted, lines: list[OutputLine]) -> None:
    """Append each statement's Python to `lines`. At a fault, append the unfinished one too and raise _FaultError."""
    skeleton = lifted.skeleton if lifted.unclosed else lifted.skeleton.rstrip("\r\n")
    valid_end = VALID.match(skeleton).end()  # type: ignore[union-attr]
    parts = BOUNDARY.split(skeleton[:valid_end])  # Code and the marks that end it take turns.
    depth = 0  # The blocks that are open.
    brackets = 0  # The brackets that were open at the statement's last comment.
    offset = 0  # How far the skeleton has been read.
    start = 0  # Where the current statement starts.
    opener = ""  # The `_stmt` placeholder of the current statement, if it has one.
    body: list[str] = []  # The rest of the current statement.
    header_comment = ""  # As in `if a:  # b`, where SPy puts the comment before <block_start>.

    def end_statement(ending: str = "") -> None:
        nonlocal opener, header_comment
        if text := python_line(opener, "".join(body)) + ending:
            lines.append(OutputLine(depth, text, start))
        opener = ""
        header_comment = ""
        body.clear()

    def fail(reason: str) -> _FaultError:
        end_statement(header_comment)
        return _FaultError(offset, reason)

    for code, mark in itertools.zip_longest(parts[::2], parts[1::2], fillvalue=""):
        if code and header_comment:
            raise fail(f"{BLOCK_START} must follow this header")
        if code:
            body.append(code)
            offset += len(code)
        if not mark:
            break
        is_header = bool(opener) and opener not in SIMPLE_STATEMENTS
        if mark[0] == "#":
            brackets += depth_change(code)
            if brackets > 0:  # A comment inside brackets does not end the statement.
                body.append("#")
                offset += len(mark)
                continue
            if header_comment:
                raise fail(f"{BLOCK_START} must follow this header")
            if is_header:
                header_comment = "  #"
            else:
                end_statement("  #" if opener or body else "#")
        elif is_header != (mark == BLOCK_START):
            raise fail(f"{BLOCK_START} must follow this header" if is_header else f"{mark} follows no header")
        elif brackets + depth_change(code) > 0:
            raise fail("a bracket is still open")
        elif mark == BLOCK_START:
            end_statement(":" + header_comment)
            depth += 1
            if depth > MAX_DEPTH:
                raise fail(f"more than {MAX_DEPTH} blocks are open")
        else:  # The mark is <line_sep>, <block_end>, or the next statement's opener.
            end_statement()
            if mark == BLOCK_END:
                depth -= 1
            if depth < 0:
                raise fail(f"{mark} ends no block")
            opener = "" if mark in (BLOCK_END, LINE_SEP) else mark
        if not header_comment:
            start = offset if opener else offset + len(mark)
        brackets = 0
        offset += len(mark)

    if valid_end < len(skeleton):
        name = _NAMES.get(skeleton[valid_end], repr(skeleton[valid_end]))
        raise fail(f"{name} cannot stand outside a string or comment")
    if lifted.unclosed:
        body.append('"')
        raise fail("this string is never closed")
    if depth or (opener and opener not in SIMPLE_STATEMENTS):
        raise fail("the text ends inside a block")
    end_statement()


def _piece_at_line(pieces: list[str], literals: list[str], line: int) -> int:
    """Return the index of the piece in which a line (counted from 1) lies once the literals are put back."""
    breaks = iter(map(count_lines, literals))
    counts = (piece.count("\n") + sum(itertools.islice(breaks, literal_count(piece))) for piece in pieces)
    last_lines = list(itertools.accumulate(counts))
    return min(bisect.bisect_left(last_lines, line), len(pieces) - 1)
