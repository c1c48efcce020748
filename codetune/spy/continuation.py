"""Turns the SPy that a model writes after a window into Python that goes on from the user's own text.

The cursor's line is written again from its start, and what the user has typed of it is passed over. Text is given out
once no later SPy can change it.
"""

import re

from codetune.spy.decoder import BOUNDARY, VALID
from codetune.spy.fragments import width_of
from codetune.spy.grammar import (
    BLOCK_END,
    BLOCK_START,
    CLOSERS,
    CURSOR,
    LINE_SEP,
    OPENERS,
    SIMPLE_STATEMENTS,
    depth_change,
)
from codetune.spy.layout import DEFINITION, IMPORT, WIDTH
from codetune.spy.literals import lift, literal_count, restore
from codetune.spy.spacing import python_line
from codetune.spy.window import Block, Window

_OPENER = re.compile(r"(?:<async_keyword>)?<[a-z_]+_stmt>")
_UNDECIDED = re.compile(r"(?:<async_keyword>|:|(?<=[\d.])[eE][-+]?|(?<=0)[xXoObB])\Z")
_HALF_A_PLACEHOLDER = re.compile(r"<[a-z_]{0,24}\Z")
_PART = re.compile(r'(?<=,) |[()\[\]{}"#,]|[^()\[\]{}"#,]+')


class Continuation:
    def __init__(self, window: Window) -> None:
        self.fault: str | None = None  # Why it takes no more.
        self.contradicts = False  # The model did not go on as the user had begun.
        self._window = window
        self._blocks = list(window.blocks)
        self._spy = window.line  # Of the statement that is being written.
        self._sent = ""  # And its Python.
        self._typed = window.typed.text  # What is left of it to pass over.
        self._margin = None if self._typed else self._indentation(window.typed.indent)
        self._previous = window.previous
        self._left_definition = False
        self._is_inline = False  # In a block on its header's line.
        self._follows_semicolon = self._typed.rstrip().endswith(";")
        self._is_import = self._typed.startswith("from") and "(" in self._typed

    def feed(self, spy: str, has_ended: bool = False) -> str:
        """The Python that `spy` makes certain."""
        if self.fault:
            return ""
        text = self._spy + spy
        lifted = lift(text)
        is_broken = not lifted.unclosed.startswith(('"""', "'''")) and re.search(
            r"(?<!\\)\n", lifted.unclosed
        )
        literals = [*lifted.literals, lifted.unclosed[: is_broken.start()] if is_broken else lifted.unclosed]
        whole = lifted.skeleton + '"' * bool(lifted.unclosed)
        skeleton = whole[: VALID.match(whole).end()]  # type: ignore[union-attr]
        out = []
        start = 0
        used = 0
        for found in BOUNDARY.finditer(skeleton):
            statement = skeleton[start : found.start()]
            mark = found[0]
            is_opener = mark.endswith("_stmt>")
            if (
                mark == "#"
                or (mark[0] == "#" and not self._ends_at_comment(statement))
                or (is_opener and not statement)
            ):
                continue
            statement += "#" * (mark[0] == "#")
            own = literals[used : (used := used + literal_count(statement))]
            out.append(self._write(statement, own, mark))
            start = found.start() if is_opener else found.end()
            if self.fault:
                return "".join(out)
        rest = skeleton[start:]
        is_whole = has_ended and not lifted.unclosed and depth_change(rest) <= 0 and not _is_header(rest)
        out.append(self._write(rest, literals[used:], LINE_SEP if is_whole else None))
        self._spy = restore(whole[start:], literals[used:])
        if is_broken or not (skeleton == whole or _HALF_A_PLACEHOLDER.match(whole, len(skeleton))):
            self.fault = self.fault or "the model wrote broken SPy"
        elif has_ended and not is_whole:
            self.fault = self.fault or "the model stopped inside a statement"
        return "".join(out)

    def _ends_at_comment(self, statement: str) -> bool:
        if self._has_open_import() and ")" not in statement:
            return not (statement.endswith(" ") or "#" in statement or "(" in statement)
        return depth_change(statement) <= 0 and not _is_header(statement)

    def _has_open_import(self) -> bool:
        """SPy leaves out its brackets, unless they hold a comment."""
        return self._is_import and depth_change(self._typed) > 0

    def _write(self, statement: str, literals: list[str], mark: str | None) -> str:
        """`mark` is what ended the statement, if it is whole."""
        python = self._python(statement, mark)
        text = ""
        if python and self._typed:
            text, typed = self._after_typed(python, literals, mark)
            self._typed = typed if mark else self._typed
        elif python:
            text = self._lead(python + " " * bool(_opener_of(statement))) + self._laid_out(
                python, 0, literals, ""
            )
        new = text[len(self._sent) :] if text.startswith(self._sent) else ""
        self._sent += new
        if not mark or self.fault:
            return new
        if python:
            self._follows_semicolon &= not self._sent
            self._sent = ""
            self._margin = None
            self._previous = python
            self._left_definition = False
            self._is_inline = (self._is_inline and not python.endswith("#")) or (
                mark == BLOCK_START and bool(self._typed)
            )
            new += "\n" * (not self._typed and not self._is_inline)
        if mark == BLOCK_START and python:
            self._blocks.append(Block(self._blocks[-1].indent + self._window.step, python))
        elif mark == BLOCK_END and len(self._blocks) > 1:
            self._left_definition |= self._blocks.pop().header.startswith(DEFINITION)
            new = new + "\n" * self._is_inline
            self._is_inline = False
        return new

    def _python(self, statement: str, mark: str | None) -> str:
        """One line's skeleton, as far as it is certain."""
        opener = _opener_of(statement)
        body = statement[len(opener) :].replace("#\n", "#")
        is_def = opener.endswith("<def_stmt>")
        if (
            is_def and depth_change(body) < 0
        ):  # A comment among the parameters has brought back their brackets.
            body = body.replace(" ", "(", 1)
        has_comment = body.endswith("#") and depth_change(body) <= 0
        if has_comment and is_def and mark is None and depth_change(self._typed) > 0:
            body = body[:-1]
            has_comment = False
        elif is_def and mark is None and re.match(r"\w+\[", body) and not has_comment:
            return ""
        elif has_comment and not _is_header(statement):
            has_comment = self._ends_at_comment(statement.removesuffix("\n")[:-1])
        if mark is None and not has_comment:
            python = python_line(opener, _UNDECIDED.sub("", body) + CURSOR)
            return python[: python.rindex(CURSOR)].rstrip(" ")
        python = python_line(opener, body[: len(body) - has_comment])
        python += ")" * (self._has_open_import() and ")" not in body)
        python += ":" * bool(python and (mark == BLOCK_START or (has_comment and _is_header(statement))))
        return f"{python}{'  ' * bool(python)}#" if has_comment else python

    def _after_typed(self, python: str, literals: list[str], mark: str | None) -> tuple[str, str]:
        """What `python` adds to the user's text, and what is left of that text for the next statement."""
        typed = self._typed
        place = 0
        optional = ";\\(,)" if self._is_import else ";\\"
        for index, character in enumerate(typed):
            if character.isspace():
                continue
            following = place + python.startswith(" ", place) + python.startswith("  ", place)
            if python.startswith(character, following):
                place = following + 1
            elif following >= len(python) and not mark:
                return "", typed
            elif character not in optional or (character == ";" and typed[index:].strip("; \t")):
                if following < len(python) or not (character == ";" or mark == BLOCK_START):
                    self.fault = "the model did not go on from the prompt"
                    self.contradicts = True
                return "", typed[index:].lstrip("; \t")
        used = literal_count(python[:place])
        text = ""
        if typed[-1] in '"#':
            text = literals[used - 1][len(self._window.typed.literals[-1]) :]
        return text + self._laid_out(python, place, literals[used:], typed), ""

    def _lead(self, python: str) -> str:
        """The blank lines and the indentation before a statement."""
        if self._is_inline:
            return " " if self._follows_semicolon else "; "
        indent = self._indentation(self._blocks[-1].indent)
        is_outer = len(self._blocks) == 1
        before = self._previous.rstrip(" #")
        leads_up = (
            not before or before.startswith("@") or (before.endswith(":") and not self._left_definition)
        )
        blanks = 0
        if self._left_definition or (python.startswith((*DEFINITION, "@")) and not leads_up):
            blanks = 1 + is_outer
        elif is_outer and before and python.startswith(IMPORT) != before.startswith(IMPORT):
            blanks = 1
        if self._margin is None:
            return "\n" * blanks + indent
        blanks = max(blanks - self._window.blanks, 0)
        if not self._margin:
            return "\n" * blanks + indent
        return (
            indent[len(self._margin) :] if indent.startswith(self._margin) else "\n" * max(blanks, 1) + indent
        )

    def _laid_out(self, python: str, place: int, literals: list[str], typed: str) -> str:
        """Inside brackets, a line breaks after a comment, when it is full, and after each item if the user's do."""
        outer = self._blocks[-1].indent
        *earlier, last = f"{' ' * outer}{typed}".split("\n")
        rows = [row for row in [*earlier[1:], last] if row.strip()] if earlier else []
        inner = (
            width_of(last) if earlier and last else width_of(rows[-1]) if rows else outer + self._window.step
        )
        depth = depth_change(typed)
        column = len(last)
        strings = iter(literals)
        has_own_lines = earlier and earlier[-1].rstrip(" #").endswith((",", *OPENERS))
        items = (
            depth - max(depth_change(last), 0) if has_own_lines and last.strip(" \t,").count(",") == 0 else -1
        )
        out = ["\n"] * typed.endswith("\\")
        is_due = typed.endswith("#")  # A line break; no space.
        is_fresh = typed[-1:].isspace()
        for part in _PART.findall(python, place):
            if is_fresh or is_due:
                if not (part := part.lstrip(" ")):
                    continue
            elif part == " " and depth > 0 and (depth == items or column > WIDTH - 16):
                is_due = True
                continue
            closes_items = part in CLOSERS and depth == items
            if (is_due and part != "#") or (closes_items and (out[-1:] or [typed[-1:]]) == [","]):
                margin = self._indentation(max(inner - self._window.step * closes_items, 0))
                out.append(f"\n{margin}")
                column = len(margin)
            elif is_due:
                out.append("  " if out and not out[-1].startswith("#") else f"\n{self._indentation(inner)}")
            elif is_fresh and typed.endswith("\n") and not closes_items:
                out.append(self._indentation(inner))
            depth += (part in OPENERS) - (part in CLOSERS)
            items = -1 if closes_items else items
            is_due = part == "#"
            is_fresh = False
            out.append(next(strings) if part in '"#' else part)
            column += len(out[-1])
        return "".join(out)

    def _indentation(self, width: int) -> str:
        return "\t" * (width // 8) + " " * (width % 8) if self._window.has_tabs else " " * width


def _opener_of(statement: str) -> str:
    return found[0] if (found := _OPENER.match(statement)) else ""


def _is_header(statement: str) -> bool:
    return _opener_of(statement) not in ("", *SIMPLE_STATEMENTS)
