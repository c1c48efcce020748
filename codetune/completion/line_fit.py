"""Cuts from a suggestion what already stands after the cursor, such as the brackets that an editor closed."""

import itertools
import re

from pygments.lexer import Lexer

from codetune.completion.lexing import open_brackets, outline

_QUOTE = re.compile(r"""(?<!\\)["'`]""")


def fitted_to_line(before: str, suggestion: str, after: str, lexer: Lexer) -> str:
    """Return the part of a suggestion that fits between `before` and `after`, the two parts of the cursor's line."""
    # An outline is a text with its strings and comments blanked out, so that their brackets do not count.
    line = outline(before + after, lexer)
    code = outline(before + suggestion + after, lexer)[len(before) :]
    if quote := _quote_around_cursor(before, after):
        up_to_the_quote = re.split(rf"(?<!\\){quote}", suggestion)[0]
        return _without_overlap(up_to_the_quote, after, code=up_to_the_quote)
    code = _up_to_a_surplus_bracket(line[: len(before)], code[: len(suggestion)], line[len(before) :])
    return _without_overlap(suggestion[: len(code)], after, code)


def _up_to_a_surplus_bracket(before: str, suggestion: str, after: str) -> str:
    """Cut a suggestion where it closes a bracket that `after` closes too. All three texts are outlines."""
    depths = itertools.accumulate(map(open_brackets, after), initial=open_brackets(before))
    never_closed = max(min(depths), 0)  # Of the brackets that are open at the cursor.
    if any(sign in after for sign in ")]}"):
        for end in range(len(suggestion)):
            if open_brackets(suggestion[: end + 1]) < -never_closed:
                return suggestion[:end]
    return suggestion


def _quote_around_cursor(before: str, after: str) -> str | None:
    """Return the quote of the string that the cursor is in, if each part of the line has an unpaired one."""
    quotes: list[str] = _QUOTE.findall(after)
    if len(quotes) % 2 == 1 and before.count(quotes[0]) % 2 == 1:
        return quotes[0]
    return None


def is_inside_word(before: str, after: str) -> bool:
    return _is_word(before[-1:] + after[:1])


def _without_overlap(suggestion: str, after: str, code: str) -> str:
    """Drop the longest end of the suggestion with which `after` starts: before `;`, `x + 1;` becomes `x + 1`.

    An end stays if the cut would split a word, lose a space, or leave a bracket or string of the suggestion open.
    `code` is the suggestion, with any strings and comments blanked out whose brackets must not count.
    """
    suggestion = suggestion.rstrip()
    for start in range(len(suggestion)):
        end = suggestion[start:]
        if not after.lstrip().startswith(end.lstrip()):
            continue
        following = after.lstrip()[len(end.lstrip()) :]
        splits_a_word = _is_word(suggestion[start - 1 : start + 1]) or _is_word(end[-1] + following[:1])
        closes_its_own = open_brackets(code[:start]) > 0 or len(_QUOTE.findall(end)) % 2
        loses_a_space = end[0].isspace() and not after[0].isspace()
        if not (splits_a_word or closes_its_own or loses_a_space):
            return suggestion[:start]
    return suggestion


def _is_word(pair: str) -> bool:
    return re.fullmatch(r"\w\w", pair) is not None
