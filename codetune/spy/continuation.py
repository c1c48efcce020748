"""Turns the SPy that a model writes after a window into Python that goes on from the user's own text.

The cursor's line is written again from its start, and what the user has typed of it is passed over. Text is given out
once no later SPy can change it.
"""

import re
from collections.abc import Iterator

from codetune.spy.decoder import BOUNDARY, VALID
from codetune.spy.fragments import indent_width
from codetune.spy.grammar import (
    BLOCK_END,
    BLOCK_START,
    CLOSERS,
    CURSOR,
    DEPTH_CHANGES,
    LINE_SEP,
    OPENERS,
    SIMPLE_STATEMENTS,
    depth_change,
)
from codetune.spy.layout import DEFINITION, IMPORT, WIDTH
from codetune.spy.literals import lift, literal_count, restore
from codetune.spy.spacing import python_line
from codetune.spy.window import TAB_WIDTH, Block, Window

_OPENER = re.compile(r"(?:<async_keyword>)?<[a-z_]+_stmt>")
_UNDECIDED = re.compile(r"(?:<async_keyword>|:|(?<=[\d.])[eE][-+]?|(?<=0)[xXoObB])\Z")
_HALF_A_PLACEHOLDER = re.compile(r"<[a-z_]{0,24}\Z")
_PART = re.compile(r'(?<=,) |[()\[\]{}"#,]|[^()\[\]{}"#,]+')
_FULL_LINE = WIDTH - 16  # Past this column, a line inside brackets breaks at its next comma.


class Continuation:
    def __init__(self, window: Window) -> None:
        self.fault: str | None = None  # Why no more SPy is accepted, once that is so.
        self.contradicts = False  # The model did not go on as the user had begun.
        self._window = window
        self._blocks = list(window.blocks)
        self._spy = window.line  # The SPy of the statement that is being written.
        self._sent = ""  # The Python of that statement that has been given out.
        self._typed = window.typed.text  # What the user typed that the model has not yet caught up with.
        # The white space before the cursor, while its line has nothing else.
        self._margin = None if self._typed else self._indentation(window.typed.indent)
        self._previous = window.previous  # The Python of the statement before.
        self._left_definition = False  # A function or a class has ended since that statement.
        self._is_inline = False  # In a block on its header's line.
        self._follows_semicolon = self._typed.rstrip().endswith(";")
        self._is_import = self._typed.startswith("from") and "(" in self._typed

    def feed(self, spy: str, has_ended: bool = False) -> str:
        """Take the model's next piece of SPy, and return the Python that it makes certain. Bad SPy sets `fault`."""
        if self.fault:
            return ""
        lifted = lift(self._spy + spy)
        break_in_string = lifted.break_in_string()
        literals = [*lifted.literals, lifted.unclosed[:break_in_string]]
        whole = lifted.skeleton_with_open_string
        skeleton = whole[: VALID.match(whole).end()]  # type: ignore[union-attr]
        out = []
        start = 0  # Of the statement that is not whole yet.
        used_literals = 0
        for statement, mark, next_start in self._whole_statements(skeleton):
            end = used_literals + literal_count(statement)
            out.append(self._write(statement, literals[used_literals:end], mark))
            used_literals = end
            start = next_start
            if self.fault:
                return "".join(out)

        rest = skeleton[start:]
        is_whole = has_ended and not lifted.unclosed and depth_change(rest) <= 0 and not _is_header(rest)
        out.append(self._write(rest, literals[used_literals:], LINE_SEP if is_whole else None))
        self._spy = restore(whole[start:], literals[used_literals:])
        is_valid = skeleton == whole or _HALF_A_PLACEHOLDER.match(whole, len(skeleton))
        if not self.fault:
            if break_in_string is not None or not is_valid:
                self.fault = "the model wrote broken SPy"
            elif has_ended and not is_whole:
                self.fault = "the model stopped inside a statement"
        return "".join(out)

    def _whole_statements(self, skeleton: str) -> Iterator[tuple[str, str, int]]:
        """Yield each statement that has ended, the placeholder or comment that ended it, and where the next starts."""
        start = 0
        for boundary in BOUNDARY.finditer(skeleton):
            statement = skeleton[start : boundary.start()]
            mark = boundary[0]
            is_opener = mark.endswith("_stmt>")
            if mark.startswith("#"):
                is_unfinished = mark == "#"  # It has no line break yet.
                if is_unfinished or not self._ends_at_comment(statement):
                    continue
                statement += "#"
            elif is_opener and not statement:
                continue
            start = boundary.start() if is_opener else boundary.end()
            yield statement, mark, start

    def _ends_at_comment(self, statement: str) -> bool:
        """Tell whether a comment after this text ends the statement, or only stands inside its brackets."""
        if self._has_open_import() and ")" not in statement:
            return not (statement.endswith(" ") or "#" in statement or "(" in statement)
        return depth_change(statement) <= 0 and not _is_header(statement)

    def _has_open_import(self) -> bool:
        """Tell whether the user has opened an import's bracket, which SPy leaves out unless it holds a comment."""
        return self._is_import and depth_change(self._typed) > 0

    def _write(self, statement: str, literals: list[str], mark: str | None) -> str:
        """Return the statement's unsent Python. If a `mark` (placeholder or comment) ended it, move on to the next."""
        python = self._python(statement, mark)
        text = ""
        if python and self._typed:
            text, still_typed = self._after_typed(python, literals, mark)
            if mark:
                self._typed = still_typed
        elif python:
            lead = self._lead(f"{python} " if _opener_of(statement) else python)
            text = lead + self._laid_out(python, start=0, literals=literals, typed="")
        new = text[len(self._sent) :] if text.startswith(self._sent) else ""
        self._sent += new
        if not mark or self.fault:
            return new
        line_break = self._end_statement(python, mark) if python else ""
        if mark == BLOCK_END and len(self._blocks) > 1:
            line_break = self._end_block() or line_break
        return new + line_break

    def _end_statement(self, python: str, mark: str) -> str:
        """Move on to the next statement, in a new block after a header. Return a line break unless the line goes on."""
        if self._sent:
            self._follows_semicolon = False
        self._sent = ""
        self._margin = None
        self._previous = python
        self._left_definition = False
        stays_inline = self._is_inline and not python.endswith("#")
        starts_inline = mark == BLOCK_START and bool(self._typed)  # The user has typed past the colon.
        self._is_inline = stays_inline or starts_inline
        if mark == BLOCK_START:
            self._blocks.append(Block(self._blocks[-1].indent + self._window.step, python))
        return "" if self._typed or self._is_inline else "\n"

    def _end_block(self) -> str:
        """Leave the innermost block, and return a line break if the block stood on its header's line."""
        if self._blocks.pop().header.startswith(DEFINITION):
            self._left_definition = True
        was_inline = self._is_inline
        self._is_inline = False
        return "\n" if was_inline else ""

    def _python(self, statement: str, mark: str | None) -> str:
        """Return the skeleton of a statement's Python, as far as no later SPy can change it."""
        opener = _opener_of(statement)
        body = statement[len(opener) :].replace("#\n", "#")
        is_def = opener.endswith("<def_stmt>")
        # Parameters that hold a comment keep their brackets, so the space after the name should have been a `(`.
        if is_def and depth_change(body) < 0:
            body = body.replace(" ", "(", 1)
        has_comment = body.endswith("#") and depth_change(body) <= 0  # A comment ends the statement.
        if is_def and mark is None:
            # While the user's bracket is open, the comment may yet prove to be inside it.
            if has_comment and depth_change(self._typed) > 0:
                return _certain_start(opener, body[:-1])
            if not has_comment and re.match(r"\w+\[", body):  # Type parameters wait for the whole signature.
                return ""
        if has_comment and not _is_header(statement):
            has_comment = self._ends_at_comment(statement.removesuffix("\n")[:-1])
        if mark is None and not has_comment:
            return _certain_start(opener, body)
        python = python_line(opener, body[:-1] if has_comment else body)
        if self._has_open_import() and ")" not in body:
            python += ")"
        if python and (mark == BLOCK_START or (has_comment and _is_header(statement))):
            python += ":"
        if has_comment:
            python += "  #" if python else "#"
        return python

    def _after_typed(self, python: str, literals: list[str], mark: str | None) -> tuple[str, str]:
        """Return what `python` adds to the user's text, and what is left of that text for the next statement.

        The two are compared without regard to spacing. If they differ, `fault` and `contradicts` are set.
        """
        typed = self._typed
        position = 0  # How much of `python` the user's characters have matched.
        # The user's text may have these characters where `python` has not.
        optional = ";\\(,)" if self._is_import else ";\\"
        for index, character in enumerate(typed):
            if character.isspace():
                continue
            following = position  # Up to two spaces are passed over, as stand before a comment.
            while following < position + 2 and python.startswith(" ", following):
                following += 1
            if python.startswith(character, following):
                position = following + 1
            elif following >= len(python) and not mark:  # The model has not caught up with the user yet.
                return "", typed
            elif character not in optional or (character == ";" and typed[index:].strip("; \t")):
                # The user's line may hold a further statement, after a semicolon or a header.
                starts_next = following >= len(python) and (character == ";" or mark == BLOCK_START)
                if not starts_next:
                    self.fault = "the model did not go on from the prompt"
                    self.contradicts = True
                return "", typed[index:].lstrip("; \t")
        used = literal_count(python[:position])
        text = ""
        if typed[-1] in '"#':  # The cursor may be inside that literal, whose rest then comes first.
            text = literals[used - 1][len(self._window.typed.literals[-1]) :]
        return text + self._laid_out(python, position, literals[used:], typed), ""

    def _blanks_before(self, python: str) -> int:
        """Return how many blank lines belong before a statement: around definitions, and around the imports."""
        is_outer = len(self._blocks) == 1
        before = self._previous.rstrip(" #")
        # A definition gets no blank lines at the text's start, or after a decorator or a header.
        leads_up = not before or before.startswith("@") or before.endswith(":")
        starts_definition = python.startswith((*DEFINITION, "@")) and not leads_up
        if self._left_definition or starts_definition:
            return 2 if is_outer else 1
        return 1 if is_outer and before and python.startswith(IMPORT) != before.startswith(IMPORT) else 0

    def _lead(self, python: str) -> str:
        """Return what goes before a statement: blank lines and indentation, or a separator on its header's line."""
        if self._is_inline:
            return " " if self._follows_semicolon else "; "
        indent = self._indentation(self._blocks[-1].indent)
        blanks = self._blanks_before(python)
        if self._margin is None:
            return "\n" * blanks + indent
        # On the cursor's own line, the user has already typed some of the blank lines and the indentation.
        blanks = max(blanks - self._window.blanks, 0)
        if not self._margin:
            return "\n" * blanks + indent
        if indent.startswith(self._margin):
            return indent[len(self._margin) :]
        return "\n" * max(blanks, 1) + indent

    def _laid_out(self, python: str, start: int, literals: list[str], typed: str) -> str:
        """Return `python` from `start` on, with its literals and with line breaks inside its brackets.

        A line breaks after a comment, when it is full, and after each item if the user's own items have a line each.
        `typed` is the user's own text of the statement, which the result follows. It is empty for a new statement.
        """
        outer_indent = self._blocks[-1].indent
        *earlier_rows, last_row = f"{' ' * outer_indent}{typed}".split("\n")
        inner_indent = _indent_inside_brackets(earlier_rows, last_row, outer_indent + self._window.step)
        depth = depth_change(typed)
        item_depth = _depth_of_items(earlier_rows, last_row, depth)  # Of a bracket with an item a line.
        column = len(last_row)
        unused_literals = iter(literals)
        out = ["\n"] if typed.endswith("\\") else []
        needs_break = typed.endswith("#")
        follows_typed_space = typed[-1:].isspace()
        for part in _PART.findall(python, start):
            if follows_typed_space or needs_break:
                part = part.lstrip(" ")
                if not part:
                    continue
            elif part == " " and depth > 0 and (depth == item_depth or column > _FULL_LINE):
                needs_break = True  # In the place of this space after a comma.
                continue
            closes_items = part in CLOSERS and depth == item_depth
            previous = out[-1] if out else typed[-1:]
            if (needs_break and part != "#") or (closes_items and previous == ","):
                width = inner_indent - self._window.step if closes_items else inner_indent
                margin = self._indentation(max(width, 0))
                out.append(f"\n{margin}")
                column = len(margin)
            elif needs_break:  # A comment stays beside the item before it.
                follows_item = bool(out) and not previous.startswith("#")
                out.append("  " if follows_item else f"\n{self._indentation(inner_indent)}")
            elif follows_typed_space and typed.endswith("\n") and not closes_items:
                out.append(self._indentation(inner_indent))
            depth += DEPTH_CHANGES.get(part, 0)
            if closes_items:
                item_depth = None
            needs_break = part == "#"
            follows_typed_space = False
            out.append(next(unused_literals) if part in '"#' else part)
            column += len(out[-1])
        return "".join(out)

    def _indentation(self, width: int) -> str:
        tabs, spaces = divmod(width, TAB_WIDTH)
        return "\t" * tabs + " " * spaces if self._window.has_tabs else " " * width


def _certain_start(opener: str, body: str) -> str:
    """Return the Python of an unfinished statement. A made-up name stands for the rest, and the line is cut there."""
    python = python_line(opener, _UNDECIDED.sub("", body) + CURSOR)
    return python[: python.rindex(CURSOR)].rstrip(" ")


def _opener_of(statement: str) -> str:
    opener = _OPENER.match(statement)
    return opener[0] if opener else ""


def _indent_inside_brackets(earlier_rows: list[str], last_row: str, default: int) -> int:
    """Return the indentation of the user's own continuation lines, if there are any.

    The first row opens the statement, so it is none. The cursor's, `last_row`, counts even if it holds only spaces.
    """
    if earlier_rows and last_row:
        return indent_width(last_row)
    filled_rows = [row for row in earlier_rows[1:] if row.strip()]
    return indent_width(filled_rows[-1]) if filled_rows else default


def _depth_of_items(earlier_rows: list[str], last_row: str, depth: int) -> int | None:
    """Return the depth of the bracket in which the user writes one item to a line, so that a completion can too.

    The result is None if the rows are not laid out so. `last_row` is the cursor's, and `depth` is that at the cursor.
    """
    if not earlier_rows:
        return None
    row_above = earlier_rows[-1].rstrip(" #")  # A `#` stands for a whole comment.
    starts_an_item = row_above.endswith((",", *OPENERS))
    has_several_items = "," in last_row.strip(" \t,")
    if not starts_an_item or has_several_items:
        return None
    opened_inside_the_item = max(depth_change(last_row), 0)
    return depth - opened_inside_the_item


def _is_header(statement: str) -> bool:
    return _opener_of(statement) not in ("", *SIMPLE_STATEMENTS)
