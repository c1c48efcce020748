"""Cuts from a suggestion what already stands after the cursor, such as the brackets that an editor closed."""

import itertools
import re

from pygments.lexer import Lexer

from codetune.completion.lexing import open_brackets, outline

_QUOTE = re.compile(r"""(?<!\\)["'`]""")


def fitted_to_line(before: str, suggestion: str, after: str, lexer: Lexer) -> str:
    """Return the part of a suggestion that fits between `before` and `after`, the two parts of the cursor's line."""
    line = outline(before + after, lexer)
    code = outline(before + suggestion + after, lexer)[len(before) :]
    if quote := _quote_around_cursor(before, after):
        inside = re.split(rf"(?<!\\){quote}", suggestion)[0]
        return _without_overlap(inside, after, code=inside)

    # It may close only the brackets before the cursor that the rest of the line does not.
    open_at_cursor = open_brackets(line[: len(before)])
    rest_of_line = line[len(before) :]
    depths = itertools.accumulate(map(open_brackets, rest_of_line), initial=open_at_cursor)
    may_close = max(min(depths), 0)
    if any(sign in rest_of_line for sign in ")]}"):
        for end in range(len(suggestion)):
            if open_brackets(code[: end + 1]) < -may_close:
                suggestion = suggestion[:end]
                break
    return _without_overlap(suggestion, after, code[: len(suggestion)])


def _quote_around_cursor(before: str, after: str) -> str | None:
    """Return the quote of the string that the cursor is in, if each part of the line has an unpaired one."""
    quotes: list[str] = _QUOTE.findall(after)
    if len(quotes) % 2 == 1 and before.count(quotes[0]) % 2 == 1:
        return quotes[0]
    return None


def is_inside_word(before: str, after: str) -> bool:
    return _is_word(before[-1:] + after[:1])


def _without_overlap(suggestion: str, after: str, code: str) -> str:
    """Drop the suggestion's end if the line goes on with it, unless that closes a bracket or a string of its own.

    Brackets are counted in `code`, which is the suggestion's outline, or inside a string the suggestion itself.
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
