"""Gathers a model's text into a suggestion, which ends where its confidence falls or where its line or block ends."""

import re

from codetune.completion.answers import Answer
from codetune.completion.code import Code
from codetune.completion.endings import CompletionFilter
from codetune.completion.language import language_of
from codetune.completion.lexing import lexer_for
from codetune.completion.line_fit import fitted_to_line

_FEWEST_CHARACTERS = 3  # Fewer are typed sooner than they are read.
# A lone word is judged at a glance and saves most of all keys, so it needs only this share of the least confidence.
_SHARE_FOR_A_FIRST_WORD = 0.25
_MOST_SPACES = 8  # Beyond the cursor's indentation.
_LAST_WORD = re.compile(r"\w+\Z")


class Suggestion:
    """Text is given out in whole lines, because an editor may stop reading a slow stream and show what it has."""

    def __init__(
        self, code: Code, min_confidence: float, least_indent: int = 0, seconds: float | None = None
    ) -> None:
        """The suggestion ends where the chance that all of it is right falls below `min_confidence`.

        It also ends before a line indented by less than `least_indent`, or at a line's end once `seconds` have passed.
        """
        self._code = code
        self._lexer = lexer_for(language_of(code), code.path)
        self._filter = CompletionFilter(code, self._lexer, least_indent, seconds)
        self._min_confidence = min_confidence
        self._confidence = 1.0  # The chance that all of the text is right.
        self._doubted: str | None = None  # The text with which that chance fell too low.
        self._written = ""  # By the model.
        self._text = ""  # What the filter has let through of that.
        self._given = 0  # How many characters of `_text` were given out.

    @property
    def is_over(self) -> bool:
        return self._filter.is_over or self._doubted is not None

    @property
    def sure_start(self) -> str:
        """Return text with which the suggestion will start, whatever the model writes next."""
        start = _whole_words(self._text, "") if self._min_confidence else self._text
        may_be_cut = self._code.rest_of_line.strip() or self._is_too_short(start)
        return "" if may_be_cut else start

    def feed(self, text: str, chance: float) -> str:
        """Take the model's next text with its chance, and return the lines that are now sure to be shown."""
        if self.is_over:
            return ""
        self._confidence *= chance
        is_first_word = self._is_too_short(_whole_words(self._written, text))
        share = _SHARE_FOR_A_FIRST_WORD if is_first_word else 1
        if self._confidence < self._min_confidence * share:
            self._doubted = text
            return ""
        self._written += text
        if self._is_lost_in_spaces():
            self._doubted = text
            return ""
        self._text += self._filter.feed(text)
        # Once the filter has let a line break through, `_text` consists of whole lines.
        if "\n" not in self._text or self._is_too_short(self._text):
            return ""
        lines = self._text[self._given :]
        self._given = len(self._text)
        return lines

    def finish(self, is_cut_short: bool) -> str:
        """Return what was not given out yet, cut where the doubt began and fitted to the rest of the cursor's line."""
        held_back = self._filter.finish(is_cut_short or self._doubted is not None)
        text = self._text
        if self._doubted is not None:
            is_on_first_line = "\n" not in text + held_back
            if is_on_first_line:
                text = _whole_words(text, self._doubted)
            elif not text.strip():  # All that there is to show would be half of a later line.
                held_back = ""
        if self._code.rest_of_line.strip():
            suggestion = fitted_to_line(self._code.cursor_line, text, self._code.rest_of_line, self._lexer)
        else:
            suggestion = text + held_back
        return "" if self._is_too_short(suggestion) else suggestion[self._given :]

    def _is_lost_in_spaces(self) -> bool:
        """A model that wanted less indentation than the cursor has would write spaces up to its limit."""
        is_indented = self._code.cursor_line.isspace()
        return is_indented and len(self._written) > _MOST_SPACES and not self._written.strip(" ")

    def _is_too_short(self, text: str) -> bool:
        return self._min_confidence > 0 and len(text.strip()) < _FEWEST_CHARACTERS


def suggestion_in(answer: Answer, code: Code, min_confidence: float) -> str:
    """Return what a completion would have been, had it been asked for with a higher least confidence."""
    suggestion = Suggestion(code, min_confidence)
    lines = "".join(suggestion.feed(text, chance) for text, chance in answer.steps)
    return lines + suggestion.finish(answer.is_cut_short and not suggestion.is_over)


def _whole_words(text: str, following: str) -> str:
    """Return `text` without its trailing spaces, and without its last word if the `following` text may continue that.

    An empty `following` may do so too: it stands for a token that is yet to come, or that has no text to show yet.
    """
    if not following or re.match(r"\w", following):
        text = _LAST_WORD.sub("", text)
    return text.rstrip()
