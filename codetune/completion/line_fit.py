"""Cuts from a suggestion what already stands after the cursor, such as the brackets that an editor closed."""

import itertools
import re

from pygments.lexer import Lexer

from codetune.completion.lexing import open_brackets, outline

_QUOTE = re.compile(r"""(?<!\\)["'`]""")


def fitted_to_line(before: str, suggestion: str, after: str, lexer: Lexer) -> str:
    """`before` and `after` are the two parts of the cursor's line."""
    line = outline(before + after, lexer)
    code = outline(before + suggestion + after, lexer)[len(before) :]
    closing_quote = _QUOTE.search(after)
    if closing_quote and len(_QUOTE.findall(after)) % 2 and before.count(closing_quote[0]) % 2:
        inside = re.split(rf"(?<!\\){closing_quote[0]}", suggestion)[0]
        return _without_overlap(inside, after, inside)

    # It may close only the brackets before the cursor that the rest of the line does not.
    depths = itertools.accumulate(
        map(open_brackets, line[len(before) :]), initial=open_brackets(line[: len(before)])
    )
    may_close = max(min(depths), 0)
    if any(sign in line[len(before) :] for sign in ")]}"):
        for end in range(len(suggestion)):
            if open_brackets(code[: end + 1]) < -may_close:
                suggestion = suggestion[:end]
                break
    return _without_overlap(suggestion, after, code[: len(suggestion)])


def is_inside_word(before: str, after: str) -> bool:
    return _is_word(before[-1:] + after[:1])


def _without_overlap(suggestion: str, after: str, code: str) -> str:
    """Drop the suggestion's end if the line goes on with it, unless that closes a bracket or a string of its own."""
    suggestion = suggestion.rstrip()
    for start in range(len(suggestion)):
        end = suggestion[start:]
        if not after.lstrip().startswith(end.lstrip()):
            continue
        following = after.lstrip()[len(end.lstrip()) :]
        splits_a_word = _is_word(suggestion[start - 1 : start + 1]) or _is_word(end[-1] + following[:1])
        closes_its_own = open_brackets(code[:start]) > 0 or len(_QUOTE.findall(end)) % 2
        if not (splits_a_word or closes_its_own or (end[0].isspace() and not after[0].isspace())):
            return suggestion[:start]
    return suggestion


def _is_word(pair: str) -> bool:
    return re.fullmatch(r"\w\w", pair) is not None
