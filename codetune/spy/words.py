"""Finds the words of a SPy text's Python, for near dedup, several times as fast as decoding would."""

import re

from codetune.spy.decoder import decode_leniently
from codetune.spy.grammar import STATEMENTS, WORDS
from codetune.spy.literals import lift, restore

_SHORT = 2000
_PLACEHOLDER = re.compile(r"(<[a-z_]+>)")
_SPELLED = {name: f" {text} " for name, text in (STATEMENTS | WORDS).items()}
# A space inside a target's brackets is a comma. Three levels of them lose the `in`.
_BEFORE_IN = re.compile(r"<for(?:_stmt)?>(?:[^ (\[<]|\((?:[^()<]|\([^()<]*+\))*+\)|\[[^\]<]*+\])*+ ")
_BEFORE_IMPORT = re.compile(r"<import_from_stmt>(?:[^ <]|<ellipsis>)*+ ")


def words_of(spy: str) -> str:
    """Return a text with the Python's words in their order. The punctuation between them may be wrong.

    A short text is decoded in full, since it may hold nothing but punctuation.
    """
    if len(spy) < _SHORT:
        return decode_leniently(spy).python
    lifted = lift(spy)
    # SPy spells the `in` of a loop and the `import` after `from` as a space.
    with_in = _BEFORE_IN.sub(r"\g<0>in ", lifted.skeleton)
    with_import = _BEFORE_IMPORT.sub(r"\g<0>import ", with_in)
    parts = _PLACEHOLDER.split(with_import)  # The odd parts are the placeholders.
    parts[1::2] = [_SPELLED.get(name, " ") for name in parts[1::2]]
    return restore("".join(parts), lifted.literals)
