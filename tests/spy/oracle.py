"""A perfect SPy model: after any prompt, it writes the rest of the file's own SPy."""

import functools
import os
import re

from codetune.spy import encode
from codetune.spy.grammar import PLACEHOLDERS
from codetune.spy.window import NotPythonError, encode_window

_PART = re.compile("|".join(PLACEHOLDERS) + r"|(\w)")


@functools.lru_cache(64)
def _letter_ends(spy):
    return [0, *(found.end() for found in _PART.finditer(spy) if found[1])]


def true_answer(text, cursor, window):
    """Its place is found by counting the letters of names, strings and comments, which SPy keeps."""
    spy = encode(text)
    try:
        letters = len(_letter_ends(encode_window(text[:cursor]).spy)) - 1
    except NotPythonError:
        return ""
    rest, signs = (
        spy[_letter_ends(spy)[min(letters, len(_letter_ends(spy)) - 1)] :],
        window.spy[_letter_ends(window.spy)[-1] :],
    )
    shared = os.path.commonprefix([rest, signs])  # noqa: RUF071
    return rest[len(shared if shared == signs else re.sub(r"<[a-z_]*\Z", "", shared)) :]
