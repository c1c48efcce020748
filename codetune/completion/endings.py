"""Ends a completion where its line or block ends, since a model would write on to the end of the file."""

import re
import time

from pygments.lexer import Lexer

from codetune.completion.code import Code
from codetune.completion.lexing import open_brackets, outline

_SHORTEST_TELLING_LINE = 8  # Characters. A line such as `}` rightly comes again and again.
# A line at the margin, but of the last statement.
_GOES_ON = re.compile(r"[{})\]]|(?:else|elif|except|finally|end)\b")


class CompletionFilter:
    """Takes a model's text piece by piece, and gives out what belongs to the completion.

    After code on the cursor's line, that is the rest of the statement. On an empty line it is the rest of the block, or
    at the top of a file one statement with its body. The cursor's line is given out as it comes. Each *later* line is
    held back until it is whole.
    """

    def __init__(self, code: Code, lexer: Lexer, least_indent: int = 0, seconds: float | None = None) -> None:
        """End before a later line indented by less than `least_indent`, or at a line's end once `seconds` are up."""
        self.is_over = False
        self._lexer = lexer
        self._least_indent = least_indent
        self._seconds = seconds
        self._started: float | None = None
        rest_of_line, _, below = (code.suffix or "").partition("\n")
        self._is_inside_line = bool(rest_of_line.strip())
        self._next_line = next((line.rstrip() for line in below.split("\n") if line.strip()), "")
        self._has_body = indent_of(self._next_line) > indent_of(code.cursor_line)
        # After Enter inside `f()`, the `)` stands on the next line, so the model need not close that bracket.
        closes_a_bracket = self._next_line.lstrip().startswith((")", "]")) and not self._has_body
        self._brackets_closed_below = 1 if closes_a_bracket else 0
        self._starts_in_docstring = code.prefix.removesuffix(code.cursor_line).count('"""') % 2 == 1
        self._takes_block = not code.cursor_line.strip()
        # The lines that are whole and not blank, from the first that the model added to.
        self._lines: list[str] = []
        self._line = code.cursor_line
        self._is_first = True  # Whether `_line` is the cursor's.
        self._has_written = False  # Whether more than white space was given out.
        self._held = ""  # The text that was taken and not yet given out.

    def feed(self, text: str) -> str:
        if text and self._started is None:
            self._started = time.monotonic()
        return "".join(self._take(character) for character in text if not self.is_over)

    def finish(self, is_cut_short: bool) -> str:
        """Return the held-back text. Of an unwanted line, or a cut one after other text, only the line break stays."""
        is_half_a_line = is_cut_short and self._has_written
        if not (self.is_over or is_half_a_line or self._is_unwanted(self._line)):
            return self._held
        line_end = re.match(r"\r?\n", self._held)
        return line_end[0] if line_end and self._has_written else ""

    def _take(self, character: str) -> str:
        """Take one character, and return the text that can now be given out."""
        if character == "\n":
            return self._end_line()
        opens_line = not (character.isspace() or self._line.strip())
        self._line += character
        if self._is_first and character != "\r":
            self._has_written = self._has_written or not character.isspace()
            return character
        self._held += character
        if opens_line and self._is_outside(self._line):
            self.is_over = True
        return ""

    def _end_line(self) -> str:
        """Take a line break, and decide whether the completion is over. Return a later line if it is wanted."""
        line = self._line.rstrip()
        given = ""
        if not self._is_first and line:
            if self._is_unwanted(line):
                self.is_over = True
                return ""
            given = self._held.removesuffix("\r")
            self._held = self._held[len(given) :]
            self._has_written = True
        self._held += "\n"
        if line and self._has_written:
            self._lines.append(line)
        self._line = ""
        self._is_first = False

        is_late = self._seconds is not None and time.monotonic() - (self._started or 0) > self._seconds
        statement_is_done = not (self._takes_block or self._is_unfinished())
        self.is_over = self._is_inside_line or (self._has_written and (statement_is_done or is_late))
        return given

    def _is_outside(self, line: str) -> bool:
        """Tell by its indentation whether a later line lies beyond the completion."""
        if indent_of(line) < self._least_indent:
            return True
        return bool(self._lines) and not self._is_unfinished() and indent_of(line) < indent_of(self._lines[0])

    def _is_unwanted(self, line: str) -> bool:
        """Tell whether a whole later line is the file's own next one, a new statement at the margin, or a loop."""
        line = line.rstrip()
        if self._is_first or not line or self._is_unfinished():
            return False
        if line == self._next_line and len(line.strip()) >= _SHORTEST_TELLING_LINE:
            return True
        if self._lines and not indent_of(line) and not _GOES_ON.match(line):
            return True
        return _ends_in_a_loop([*self._lines, line])

    def _is_unfinished(self) -> bool:
        """Tell whether the lines so far need another: a string or bracket is open, or they end in a backslash.

        So does a decorator, if a block is wanted. A `{` needs none if the file already has its body below the cursor.
        """
        text = "\n".join(self._lines)
        if text.count('"""') % 2:  # These quotes open a string, unless they close the one around the cursor.
            return not self._starts_in_docstring
        last = self._lines[-1] if self._lines else ""
        if last.endswith("\\") or (last.startswith("@") and self._takes_block):
            return True
        code = outline(text, self._lexer)
        has_open_brace = open_brackets(code, "{") > 0 and not self._has_body
        return has_open_brace or open_brackets(code, "([") > self._brackets_closed_below


def _ends_in_a_loop(lines: list[str]) -> bool:
    """Tell whether the last line comes three times in a row, or a run of several last lines comes twice."""
    if lines[-3:] == [lines[-1]] * 3:
        return True
    run_lengths = range(2, len(lines) // 2 + 1)
    return any(lines[-length:] == lines[-2 * length : -length] for length in run_lengths)


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())
