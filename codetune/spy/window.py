"""Encodes the Python before a cursor, for a model to go on from.

The result is a stretch of SPy as a training row has it: it may close blocks that opened before it, and it leaves its
own open. Lines that cannot be Python are left out.
"""

import itertools
import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from codetune.spy.cursor import STATEMENT_FOLLOWS, spellings
from codetune.spy.encoder import LazyImportError, encode_line, finish
from codetune.spy.fragments import (
    NO_PYTHON,
    Line,
    indent_width,
    is_doubtful,
    language_of,
    lift_fragment,
    logical_lines,
)
from codetune.spy.grammar import BLOCK_END, BLOCK_START, LINE_SEP, OPENERS, depth_change
from codetune.spy.prefix_state import State, advance

_BREAKS = re.compile(r"\s*\n\s*|[\\\t\f]")
_OTHER_COMMENT = re.compile(r'^#include [<"]|\A#!.*\b(?:[a-z]*sh|perl|ruby|node)\b(?!.*python)', re.MULTILINE)
_DEEPEST = 100  # As in Python.
TAB_WIDTH = 8
_LOOK_BACK = 200  # The characters before the cursor in which blank lines are counted.


class NotPythonError(ValueError):
    def __init__(self, is_prose: bool) -> None:
        super().__init__(is_prose)
        self.is_prose = is_prose


class Block(NamedTuple):
    indent: int  # The indentation of its statements.
    header: str = ""  # Empty if it is not in the text.


@dataclass(frozen=True)
class Window:
    spy: str
    starts: tuple[str, ...]  # If any, the model must go on with one of these.
    state: State | None  # After `spy`, if it is known.
    typed: Line  # The cursor's logical line, which may be blank.
    line: str  # As much of its SPy as `spy` has.
    blocks: tuple[Block, ...]  # From the file's own level to the cursor's.
    step: int  # The user's indentation, in columns.
    has_tabs: bool
    previous: str  # The line before, and how many blank ones followed it.
    blanks: int
    is_doubtful: bool  # Whether its strings and its code may have been taken for each other.


def encode_window(text: str) -> Window:
    """Encode the text before a cursor, whose line breaks must be plain newlines. Raises NotPythonError."""
    lifted = lift_fragment(text)
    skeleton = lifted.skeleton_with_open_string
    if (language := language_of(skeleton)) != "python" or _OTHER_COMMENT.search(text):
        raise NotPythonError(language == "prose")
    lines = logical_lines(skeleton, [*lifted.literals, lifted.unclosed])
    has_tabs = f"\n{skeleton}".count("\n\t") > skeleton.count("\n ")
    step = _step(lines, has_tabs)
    *above, typed = _with_first_placed(lines, step)

    writer = _Writer(step)
    for line in above:
        writer.add(line)
    writer.reach(typed)
    written = "".join(writer.out)
    # A last separator is held back, since SPy leaves it out before some statements.
    separator = LINE_SEP if written.endswith(LINE_SEP) else ""
    before = written.removesuffix(separator)
    if typed.text:
        known, starts = _up_to_cursor(typed, separator, writer.in_match)
    else:
        known = ""
        starts = _starts_after_statement(above, writer.blocks[-1]) if separator else ()

    spelled = _restored(known, typed)
    trailing_blanks = re.search(r"\n[ \t\n]*\Z", skeleton[-_LOOK_BACK:])
    state_before = State(blocks=len(writer.blocks) - 1, statement=_statement_state(written))
    return Window(
        spy=finish(before, writer.literals) + spelled.replace("(" * typed.unseen, "", 1),
        starts=starts,
        state=None if typed.unseen else advance(state_before, spelled),
        typed=typed,
        line=spelled.removeprefix(separator),
        blocks=tuple(writer.blocks),
        step=step,
        has_tabs=has_tabs,
        previous=above[-1].text if above else "",
        blanks=trailing_blanks[0].count("\n") - 1 if trailing_blanks else 0,
        is_doubtful=is_doubtful(text, lifted),
    )


def _statement_state(written: str) -> str:
    """Return the lexer's `State.statement` after the whole lines, whose last <line_sep> is held back."""
    if written.endswith(LINE_SEP):
        return "simple"
    return "block" if written.endswith(BLOCK_START) else ""


def _starts_after_statement(above: list[Line], block: Block) -> tuple[str, ...]:
    """Return the marks that may follow the last statement. A function may not end right after its docstring."""
    if above and block.header.startswith(("def", "async")) and _is_docstring(above[-2:]):
        return STATEMENT_FOLLOWS
    return (*STATEMENT_FOLLOWS, BLOCK_END)


def _up_to_cursor(typed: Line, separator: str, in_match: bool) -> tuple[str, tuple[str, ...]]:
    """Return the start that all SPy spellings of the cursor's line share, and how each of them goes on.

    For `x = No` that is `x=`, then `No` or `<none>`. If a spelling ends there, any text may follow and none is listed.
    `separator` is put before each spelling that does not open with a statement's placeholder.
    """
    line = _BREAKS.sub(" ", typed.text)
    if not line.strip() or NO_PYTHON.search(line):
        raise NotPythonError(is_prose=False)
    found = ["#"] if line == "#" else spellings(line, in_match)
    if not found:
        raise NotPythonError(is_prose=False)
    separated = [text if text.startswith(STATEMENT_FOLLOWS) else separator + text for text in found]
    shared = os.path.commonprefix(separated)  # noqa: RUF071 - these are no paths.
    known = re.sub(r"<[a-z_]*\Z", "", shared)  # Half a placeholder is no token.
    starts = tuple(text[len(known) :] for text in separated)
    return known, starts if all(starts) else ()


def _restored(skeleton: str, typed: Line) -> str:
    spy = finish(skeleton, typed.literals)
    return spy.removesuffix("\n") if typed.text.endswith("#") else spy  # That comment goes on.


def _is_header(text: str) -> bool:
    return text.rstrip(" \t#").endswith(":")


def _is_docstring(lines: list[Line]) -> bool:
    return _is_header(lines[0].text) and lines[-1].text.strip() in ('"', 'r"')


def _step(lines: list[Line], has_tabs: bool) -> int:
    """Return the columns by which the user indents a block.

    That is the commonest step from a header to the code after it. The first line is not trusted, as it may be cut.
    """
    code = [line for line in lines if line.text != "#"]
    steps = {  # By the index of each header: how much further in the line after it stands.
        index: body.indent - header.indent
        for index, (header, body) in enumerate(itertools.pairwise(code))
        if _is_header(header.text)
    }
    with_body = [index for index in steps if code[index + 1].text]
    sure_steps = Counter(steps[index] for index in with_body if index > 0 and steps[index] > 0)
    if sure_steps:
        return sure_steps.most_common(1)[0][0]
    if has_tabs:
        return TAB_WIDTH
    bodies = [code[index + 1].indent for index in with_body]
    return _guessed_step(code, bodies, last_step=steps[max(steps)] if steps else 0)


def _guessed_step(code: list[Line], bodies: list[int], last_step: int) -> int:
    """Return four columns, unless the lines' indentations point to two or three.

    `bodies` are the indentations of the code right after each header. `last_step` is the step after the last header.
    """
    indents = [line.indent for line in code[1:] if line.text and line.indent]
    if not indents:
        indents = [code[-1].indent if code else 0]
    if last_step in (2, 3) and all(indent % 4 != 0 for indent in indents):
        return last_step
    return 2 if any(indent % 4 == 2 for indent in [*indents[:-1], *bodies]) else 4


def _with_first_placed(lines: list[Line], step: int) -> list[Line]:
    """Infer the first line's indentation from the next, since a text may start in the middle of a line."""
    first = lines[0]
    following = next((line for line in lines[1:] if line.text != "#"), None)
    # The text starts inside a bracket that is still open, so its rows are items, a step right of their statement.
    if first.unseen and depth_change(first.text) > 0:
        level = max(first.indent - step, 0) // step
        return [first._replace(indent=level * step), *lines[1:]]
    opening, _, inside = first.text.partition("\n")
    # A lone statement whose first row opens a bracket stands one step left of its second row.
    if not following and inside.strip() and opening.rstrip(" #").endswith(tuple(OPENERS)):
        return [first._replace(indent=max(first.indent, indent_width(inside) - step)), *lines[1:]]
    if first.text == "#" or not following:
        return lines
    indent = following.indent - step if _is_header(first.text) else following.indent
    return [first._replace(indent=max(first.indent, indent)), *lines[1:]]


class _Writer:
    """Encodes lines as `encode_lines` does, but makes up the blocks whose headers it has not seen."""

    def __init__(self, step: int) -> None:
        self.out: list[str] = []
        self.literals: list[str] = []
        self.blocks = [Block(0)]
        self._step = step
        self._is_empty = False  # Whether the innermost block has no statement yet.
        self._comments: list[Line] = []

    @property
    def in_match(self) -> bool:
        return self.blocks[-1].header.startswith("match")

    def add(self, line: Line) -> None:
        """Encode a whole line. One that is no Python is left out, but still opens a block if it ends in a colon."""
        if line.text == "#":
            self._comments.append(line)
            return
        self._move_to(line.indent)
        text = _BREAKS.sub(" ", line.text).strip()
        encoded = ""
        is_balanced = not line.unseen and depth_change(text) == 0
        if is_balanced and not NO_PYTHON.search(f"{text} "):
            try:
                encoded = encode_line(text, self.in_match)
            except (LookupError, ValueError, LazyImportError):
                encoded = ""
        is_header = _is_header(text)
        self._is_empty = is_header
        if is_header:
            self.blocks.append(Block(line.indent + self._step, text))
        if encoded and is_header == encoded.endswith(BLOCK_START):
            self.out.append(encoded)
            self.literals += line.literals

    def reach(self, typed: Line) -> None:
        """Open or close blocks up to the cursor's line."""
        if typed.text not in ("", "#"):
            self._move_to(typed.indent)
        elif self._is_empty:
            self._move_to(max(typed.indent, self.blocks[-1].indent))
        elif self.out or len(self.blocks) > 1:
            self._move_to(self._open_level_for(typed))
        elif self._comments and not typed.text:
            self._move_to(max(self._comments[-1].indent, typed.indent))
        else:  # Nothing comes before, so only the cursor tells the level.
            self._move_to(typed.indent)

    def _open_level_for(self, typed: Line) -> int:
        """Return the indentation of the open block to which a blank line or a comment at the cursor belongs.

        A blank line may not have all its indentation yet. Unless comments lead up to it, it closes no block.
        """
        innermost = self.blocks[-1].indent
        if typed.text:
            level = typed.indent
        else:
            level = max(self._comments[-1].indent, typed.indent) if self._comments else innermost
        return next((block.indent for block in self.blocks if block.indent >= level), innermost)

    def _move_to(self, indent: int) -> None:
        """Write the waiting comments, and close or make up blocks until the innermost has this indentation."""
        for comment in self._comments:
            self._close(max(comment.indent, indent))
            self.out.append("#")
            self.literals += comment.literals
        self._comments.clear()
        self._close(indent)
        top = self.blocks[-1]
        if indent > top.indent and not self._is_empty:
            first = top.indent + self._step
            between = range(first, indent, self._step)[: _DEEPEST - len(self.blocks)]
            self.blocks += map(Block, [*between, indent])
        else:
            self.blocks[-1] = top._replace(indent=indent)
        self._is_empty = False

    def _close(self, indent: int) -> None:
        """Close each block that a line with this indentation has left."""
        while len(self.blocks) > 1 and indent <= self.blocks[-2].indent:
            self.blocks.pop()
            if self.out:
                self.out.append(BLOCK_END)
            self._is_empty = False
