"""An incremental lexer that says whether a text is still a valid prefix of SPy.

This knows strings, comments, brackets and blocks, but no grammar of expressions.
"""

import re
from collections.abc import Container
from typing import NamedTuple

from codetune.spy.grammar import BLOCK_END, BLOCK_START, LINE_SEP, PLACEHOLDERS, SIMPLE_STATEMENTS

_PART = re.compile("|".join([*PLACEHOLDERS, r"[0-9A-Za-z_\x80-\U0010ffff]+", "."]), re.DOTALL)
_FORMAT_PREFIXES = frozenset({"f", "t", "fr", "rf", "tr", "rt"})
_OPENER_OF = {")": "(", "]": "[", "}": "{"}
_SYMBOLS = frozenset("+-/%&|^@~*=:.")
_NO_F_STRING = -1
# After any other keyword or operator, the space that Python would have is a stray comma.
_COMMA_MAY_FOLLOW = frozenset(
    [*"*/:.", "<true>", "<false>", "<none>", "<ellipsis>", "<import_from_future_stmt>"]
)


class State(NamedTuple):
    blocks: int = 0
    brackets: str = ""
    statement: str = ""  # Once it has started: "async", "header" or "simple". "block" in an empty block.
    # The last part of code, where it limits the next: a comma, an opening bracket, a word (see `_prefix`), or the two
    # quotes of an empty string. It is a space after a space, and after a keyword or operator that no comma may follow.
    last: str = ""
    inside: str = ""  # "#" in a comment; in a string, its quote.
    # What a string so far ends in: a backslash, a brace that may be doubled, or quotes. "start" while it is empty.
    pending: str = ""
    fields: int = _NO_F_STRING  # In an f-string, the braces that are open.

    @property
    def may_end(self) -> bool:
        is_closed = not self.blocks and not self.brackets and self.inside in ("", "#")
        return is_closed and self.statement in ("", "simple")


def shape(text: str) -> str:
    """Return a text with its words made alike, since texts of one shape change every state alike.

    A vocabulary has far fewer shapes than tokens.
    """
    parts = _PART.findall(text)
    return "".join("a" if _is_word(part) and _prefix(part) == "a" else part for part in parts)


def advance(state: State, text: str, banned: Container[str] = ()) -> State | None:
    """Return the state after `text`, or None if SPy cannot go on that way.

    Strings and comments may not hold any of `banned`.
    """
    for part in _PART.findall(text):
        if part == "\0" or (state.inside and part in banned):
            return None
        if state.inside == "#":
            following = _in_comment(state, part)
        elif state.inside:
            following = _in_string(state, part)
        else:
            following = _in_code(state, part)
        if following is None:
            return None
        state = following
    return state


def _in_comment(state: State, part: str) -> State | None:
    if part == "\r":
        return None
    return state._replace(inside="") if part == "\n" else state


def _is_word(part: str) -> bool:
    return part[0].isalnum() or part[0] == "_" or not part.isascii()


def _prefix(word: str) -> str:
    """Return a word if it can be the prefix of a string, and else a stand-in for any word."""
    return word.lower() if word.lower() in _FORMAT_PREFIXES or word in ("r", "R") else "a"


def _in_string(state: State, part: str) -> State | None:
    """Return the state after a word, placeholder or character in a string, or None if it may not stand there."""
    quote = state.inside
    pending = state.pending
    fields = state.fields
    is_field_brace = fields != _NO_F_STRING and part in "{}"
    if pending == "\\" and not is_field_brace:  # The part is escaped. After \r, so is the \n.
        return state._replace(pending="\\" if part == "\r" else "")
    if is_field_brace:
        if part == "{" and pending == "{":  # Doubled, a brace is only text.
            return state._replace(pending="", fields=0)
        if part == "{":
            return state._replace(pending="" if fields else "{", fields=fields + 1)
        return state._replace(pending="", fields=max(fields - 1, 0))
    if fields > 0:  # The code in an f-string's field is not checked.
        return state._replace(pending="")
    if part == quote[0]:
        if pending == "start":  # The string is empty, unless a third quote follows.
            return state._replace(inside="", pending="", last=quote * 2)
        if len(pending) + 1 == len(quote):  # This is the last of the closing quotes.
            return state._replace(inside="", pending="", last="", fields=_NO_F_STRING)
        return state._replace(pending=pending + part)
    if part in "\r\n" and len(quote) == 1:
        return None
    return state._replace(pending="\\" if part == "\\" else "")


def _in_code(state: State, part: str) -> State | None:
    """Return the state after a word, placeholder or character in code, or None if it may not stand there."""
    statement = state.statement
    last = state.last
    if last == part * 2 and part in "\"'":  # A third quote opens a long string.
        return state._replace(inside=part * 3, last="")
    state = state._replace(last="", fields=_NO_F_STRING)
    if part in (LINE_SEP, BLOCK_START, BLOCK_END) or part.endswith("_stmt>"):
        return None if state.brackets else _at_boundary(state, part)
    if part == "<async_keyword>" and not state.brackets:
        return state._replace(statement="async") if statement in ("", "block", "simple") else None
    if part == "#":
        ends_statement = statement == "simple" and not state.brackets
        return state._replace(inside="#", statement="" if ends_statement else statement)
    if statement == "async":
        return None
    if part in " ,":  # SPy writes most commas as spaces.
        follows_item = last not in ("(", "[", "{", " ") and last + part != ",,"
        return state._replace(last=part) if statement in ("header", "simple") and follows_item else None
    state = state._replace(statement="header" if statement == "header" else "simple")
    if part in "([{":
        return state._replace(brackets=state.brackets + part, last=part)
    if part in _OPENER_OF:
        if not state.brackets.endswith(_OPENER_OF[part]):
            return None
        return state._replace(brackets=state.brackets[:-1])
    if part in "\"'":
        fields = 0 if last in _FORMAT_PREFIXES else _NO_F_STRING
        return state._replace(inside=part, pending="start", fields=fields)
    if _is_word(part):
        return state._replace(last=_prefix(last + part if last.isalpha() else part))
    if part not in PLACEHOLDERS and part not in _SYMBOLS:
        return None
    return state if part in _COMMA_MAY_FOLLOW else state._replace(last=" ")


def _at_boundary(state: State, mark: str) -> State | None:
    """Return the state after a mark that opens or ends a statement or a block."""
    if state.statement == "async":
        can_be_async = mark in ("<def_stmt>", "<for_stmt>", "<with_stmt>")
        return state._replace(statement="header") if can_be_async else None
    # A block must start after a header, and can start nowhere else.
    if (state.statement == "header") != (mark == BLOCK_START):
        return None
    if mark == BLOCK_START:
        return state._replace(blocks=state.blocks + 1, statement="block")
    if mark == BLOCK_END:
        if not state.blocks or state.statement == "block":
            return None
        return state._replace(blocks=state.blocks - 1, statement="")
    if mark == LINE_SEP:
        return state._replace(statement="") if state.statement == "simple" else None
    last = "" if mark in _COMMA_MAY_FOLLOW else " "
    return state._replace(statement="simple" if mark in SIMPLE_STATEMENTS else "header", last=last)
