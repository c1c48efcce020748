"""Quality filters, with the values of BigCode's pipeline for The Stack. Each returns its reason, or None."""

import re

import numpy as np

from codetune.preprocess.recipe import Curation
from codetune.sources.document import Document
from codetune.spy.literals import lift

_COMMENT_MARK = re.compile(r"\s*(?:\*|//[/!]?|#|--|;+)\s|\s*/\*(?!.*\*/\s*\S)")
_LONGEST_COMMENT = 10  # Times the longest line of code. A longer comment holds data, such as a picture.
_PROSE_CHARACTERS_PER_WORD = 12  # On average, at most.
_SHARE_OF_LONG_LINES = 0.5  # Of the characters of a source file, at most.
# Finds the mark that `lift` leaves for each literal. The group is set for a comment or a string alone on its line.
_LITERAL = re.compile(r'(^[ \t]*[rRuU]?"(?=[ \t]*(?:#|\r?$))|#)|"', re.MULTILINE)


def low_quality(document: Document, settings: Curation) -> str | None:
    """Return the reason to drop a document for long lines or few letters, or None.

    Long lines get a second, milder test: a source file (not a record) may have some, unless the user changed the
    limits, and other code may have long comments.
    """
    text = document.text
    reason = _long_lines(text, settings)
    if reason and document.path_in_source and _has_usual_limits(settings):
        reason = _mostly_long_lines(text, settings)
    elif reason and document.is_code:
        reason = _long_lines(_without_long_comments(text, settings), settings)
    return reason or _few_letters(text, settings)


def comment_share(python: str, settings: Curation) -> str | None:
    """Return the reason to drop Python with too little or too much in comments and docstrings, or None."""
    if (settings.min_comment_share, settings.max_comment_share) == (0, 1):
        return None
    lifted = lift(python)  # Takes the comments and strings out, and leaves a mark for each.
    marks = _LITERAL.findall(lifted.skeleton)
    comments = (text for text, is_comment in zip(lifted.literals, marks, strict=True) if is_comment)
    share = sum(map(len, comments)) / len(python)
    if share < settings.min_comment_share:
        return "few_comments"
    return "mostly_comments" if share > settings.max_comment_share else None


def is_allowed(licenses: list[str] | None, allowed: tuple[str, ...]) -> bool:
    """Tell whether all of a document's licences are allowed, since each may cover other files of its repository."""
    names = {name.strip().lower() for entry in allowed for name in entry.split(",")}
    return bool(licenses) and all(name.strip().lower() in names for name in licenses or ())


def _long_lines(text: str, settings: Curation) -> str | None:
    """Return the reason to drop a text if one line, or the mean of its lines, is too long."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if _has_line_over(text, settings.max_line_length):
        return "long_line"
    # This is faster than str.count.
    breaks = int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n")))
    lines = breaks if text.endswith("\n") else breaks + 1
    return "long_mean_line" if len(text) - breaks > settings.max_mean_line_length * lines else None


def _has_line_over(text: str, longest: int) -> bool:
    """Tell whether a line exceeds `longest`. Jumping to the last line break within reach passes over most lines."""
    start = 0
    while len(text) - start > longest:
        line_break = text.rfind("\n", start, start + longest + 1)
        if line_break < 0:
            return True
        start = line_break + 1
    return False


def _has_usual_limits(settings: Curation) -> bool:
    limits = (settings.max_line_length, settings.max_mean_line_length)
    return limits == (Curation.max_line_length, Curation.max_mean_line_length)


def _mostly_long_lines(text: str, settings: Curation) -> str | None:
    """Return the reason to drop a file that is mostly over-long lines, or whose others are long on average, or None."""
    # Long lines of prose are ignored.
    lines = [
        line for line in text.split("\n") if len(line) <= settings.max_mean_line_length or not _is_prose(line)
    ]
    usual = [line for line in lines if len(line) <= settings.max_line_length]
    in_long_lines = sum(map(len, lines)) - sum(map(len, usual))
    if in_long_lines > _SHARE_OF_LONG_LINES * len(text):
        return "long_line"
    return _long_lines("\n".join(usual), settings)


def _without_long_comments(text: str, settings: Curation) -> str:
    """Leave out the long lines that people write, such as a paragraph or a link in a doc comment.

    If no more than two lines would be left, the text is returned whole.
    """
    longest = _LONGEST_COMMENT * settings.max_line_length
    lines = [
        line
        for line in text.split("\n")
        if not (settings.max_line_length < len(line) <= longest and _is_comment(line))
    ]
    return "\n".join(lines) if len(lines) > 2 else text


def _is_comment(line: str) -> bool:
    """Tell whether a line is a comment. One inside a docstring has no mark, so it must read as sentences."""
    return bool(_COMMENT_MARK.match(line)) or _is_prose(line)


def _is_prose(line: str) -> bool:
    words = line.split()
    has_short_words = len(words) >= len(line) / _PROSE_CHARACTERS_PER_WORD
    is_mostly_letters = sum(map(str.isalpha, words)) > len(words) / 2
    return has_short_words and is_mostly_letters


def _few_letters(text: str, settings: Curation) -> str | None:
    """Return the reason to drop a text if too small a share of it is letters and digits."""
    needed = settings.min_alphanumeric * len(text)
    values = np.frombuffer(text.encode(), np.uint8)
    in_ascii = 0
    for first, last in (b"az", b"AZ", b"09"):
        in_ascii += int(np.count_nonzero((first <= values) & (values <= last)))
        if in_ascii >= needed:  # Nearly always so after the small letters, which spares the slow count below.
            return None
    return None if sum(map(str.isalnum, text)) >= needed else "low_alphanumeric"
