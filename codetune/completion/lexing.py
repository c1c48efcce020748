"""Tells code from its comments and strings, with Pygments' lexers."""

import functools
import re
from contextlib import suppress

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name, get_lexer_for_filename
from pygments.token import Comment, String
from pygments.util import ClassNotFound

# In an outline, these stand for each character of a comment, and for each of a string.
IN_COMMENT = "\0"
IN_STRING = "\1"


@functools.lru_cache(256)
def lexer_for(language: str | None, path: str | None = None) -> Lexer:
    """Return the language's lexer, or else that for the file's name, or else JavaScript's."""
    with suppress(ClassNotFound):
        # PHP's lexer is told that it starts in code, since a part of a file lacks the opening tag.
        return get_lexer_by_name(language or "", startinline=True)
    with suppress(ClassNotFound):
        return get_lexer_for_filename(path or "")
    return get_lexer_by_name("javascript")  # Most languages write comments and strings as it does.


def outline(text: str, lexer: Lexer) -> str:
    """Return a text with its comments and strings blanked out, so that each place and line stays where it is."""
    characters = list(text)
    for start, kind, token in lexer.get_tokens_unprocessed(text + "\n"):
        if kind in Comment or kind in String.Doc:
            blank = IN_COMMENT
        elif kind in String:
            blank = IN_STRING
        else:
            continue
        characters[start : start + len(token)] = re.sub(".", blank, token)
    return "".join(characters[: len(text)])


def open_brackets(code: str, openings: str = "([{") -> int:
    """Return how many brackets of these kinds an outline leaves open."""
    closings = openings.translate(str.maketrans("([{", ")]}"))
    return sum(map(code.count, openings)) - sum(map(code.count, closings))
