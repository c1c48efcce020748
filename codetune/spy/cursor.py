"""The SPy of the line that is being typed. Its last word may still become a keyword, so there can be several."""

import keyword
import re
from contextlib import suppress
from typing import NamedTuple

from codetune.spy import grammar
from codetune.spy.encoder import TOKEN, LazyImportError, encode_line, header_colon
from codetune.spy.grammar import (
    BLOCK_END,
    BLOCK_START,
    CLOSERS,
    COMPOUND,
    CURSOR,
    LINE_SEP,
    OPENERS,
    depth_change,
)

STATEMENT_FOLLOWS = (LINE_SEP, "<async_keyword>", *grammar.STATEMENTS)

_NO_NAME_FOLLOWS = tuple("< ([{)]}.,:=+-/%&|^@#")
_OPERAND = re.compile(rf"{grammar.NAME}|{grammar.NUMBER}")
_LONGEST_KEYWORD = 8
_HALF_A_WORD = re.compile(rf"(?<![\w.])[A-Za-z]{{1,{_LONGEST_KEYWORD}}}\Z")
_LOOK_BACK = 200  # The characters in which the token before the last is sought.
_WHOLE_TOKENS = [*keyword.kwlist, *(text for text in grammar.WORDS.values() if not text.isalpha())]
# A keyword that has no placeholder where it stands.
_BARE_KEYWORD = re.compile(rf"(?:{'|'.join(keyword.kwlist)})\Z")
_OPENINGS = (
    "async def",
    "async for",
    "async with",
    "except*",
    "from __future__ import",
    "match",
    "case",
    "type",
)


class _Reading(NamedTuple):
    """A line up to the cursor, with its last token settled."""

    line: str
    tokens: list[str]
    first: str  # The first token, not counting `async`.
    is_soft: bool  # Whether `first` is the soft keyword `match` or `case`.
    colon: int | None  # The index of a header's colon, or len(tokens) until it is typed. None if no header.

    def spelled_as_whole(self) -> list[str]:
        """If the line may be whole already, return its SPy with each mark that may follow. Else return nothing."""
        line, tokens, first, is_soft, colon = self
        is_closed = not depth_change(line)
        if line[-1] == "#" and is_closed:
            has_inline_body = colon is not None and colon < len(tokens) - 2  # As in `if a: b  # c`.
            return [encode_line(line, in_match=is_soft and has_inline_body).rpartition("#")[0] + "#"]
        if colon == len(tokens) - 1:
            header = encode_line(line.rstrip(), in_match=False).removesuffix(BLOCK_START)
            marks = [BLOCK_START, "#", ":="] if line.endswith(" :") else [BLOCK_START, "#"]
            return [header + mark for mark in marks]
        if first == "def" and is_closed and tokens[-1] == ")" and "->" not in tokens and colon == len(tokens):
            header = encode_line(f"{line}:", in_match=False).removesuffix(BLOCK_START)
            return [header + mark for mark in (BLOCK_START, "<arrow>", "#")]
        if first == "from" and tokens[-1] == ")":
            statement = encode_line(line.rstrip(), in_match=False).removesuffix(LINE_SEP)
            return [statement + mark for mark in (*STATEMENT_FOLLOWS, BLOCK_END, "#")]
        return []

    def spelled_as_unfinished(self) -> list[str]:
        """Complete the line with made-up text, encode it, and cut the result at the cursor."""
        line, tokens, first, is_soft, colon = self
        ending = _closers(tokens)
        if first == "def" and colon is not None and "(" not in tokens:
            ending += "()"
        if first == "from" and line != first and "import" not in tokens:
            ending += " import _"
        if colon == len(tokens):
            ending += ":"
        is_in_word = _OPERAND.fullmatch(tokens[-1]) and line[-1] != " "
        ends_with_function_name = first == "def" and len(tokens) == tokens.index("def") + 2
        if ends_with_function_name:
            line = line.rstrip()
        space = "" if is_in_word or ends_with_function_name else " "
        encoded = encode_line(f"{line}{space}{CURSOR}{ending}", in_match=is_soft)
        spy = encoded[: encoded.rindex(CURSOR)]
        is_lone_keyword = is_soft and len(tokens) == 1
        if line[-1] == " " and _is_operand(tokens[-1]) and not is_lone_keyword and not spy.endswith(">"):
            # SPy drops the space after this operand, so the model must be kept from making the operand longer.
            return [spy + mark for mark in _NO_NAME_FOLLOWS]
        return [spy]


def spellings(line: str, in_match: bool) -> list[str]:
    """Return the ways in which SPy may spell the skeleton of a logical line up to the cursor.

    The model's text must start with one of them. There are none if no statement starts that way.
    `in_match` says that the line stands directly in a match statement.
    """
    found = []
    for reading in _readings(line):
        with suppress(LookupError, ValueError, LazyImportError):  # The encoder fails on what is no Python.
            spelled = _spell_reading(reading, in_match)
            found += [spy for spy in spelled if reading == line or not _BARE_KEYWORD.search(spy)]
    return list(dict.fromkeys(found))


def _readings(line: str) -> list[str]:
    """Return the line with each token that its last word may still become: `x = No` may be `x = None `.

    A reading ends with a space if its last token is whole.
    """
    tokens = TOKEN.findall(line)
    readings = [f"{opening} " for opening in _OPENINGS if f"{opening} ".startswith(line)]
    if line[-1] in ' "#':
        return [line, *readings]
    word = _HALF_A_WORD.search(line[-_LONGEST_KEYWORD - 1 :])
    if word:
        unfinished = word[0]
    else:
        unfinished = ".." if line.endswith("..") else tokens[-1]
    before = line[: -len(unfinished)]
    previous = "".join(TOKEN.findall(before[-_LOOK_BACK:])[-1:])  # The token before, if any.
    follows_operand = _is_operand(previous) or previous in CLOSERS
    cannot_be_keyword = not word and unfinished[0].isalnum()
    if previous in ("def", "class") or (unfinished == "." and follows_operand) or cannot_be_keyword:
        return [line, *readings]
    if word and previous in ('"', "#") and re.fullmatch(grammar.STRING, f'{unfinished}"'):
        readings.append(f'{line}"{CURSOR}')  # The word may be the prefix of a further string.
    # Neither a lone `!` nor a name straight after an operand is Python, so these must grow.
    as_it_is = [] if unfinished == "!" or (word and follows_operand) else [line]
    completed = [f"{before}{token} " for token in _WHOLE_TOKENS if token.startswith(unfinished)]
    return [*as_it_is, *completed, *readings]


def _spell_reading(line: str, in_match: bool) -> list[str]:
    """Return the SPy spellings of a line whose last token is settled."""
    if line.endswith(f'"{CURSOR}'):  # A string's prefix, which needs <concat> before it.
        return [text[:-1] for text in _spell_reading(line[:-1], in_match)]
    tokens = TOKEN.findall(line)
    first = tokens[1] if tokens[0] == "async" and len(tokens) > 1 else tokens[0]
    is_soft = first in ("match", "case") and _opens_with_keyword(line, first, tokens, in_match)
    is_header = (first in COMPOUND and line != first) or is_soft
    reading = _Reading(line, tokens, first, is_soft, colon=header_colon(tokens) if is_header else None)
    return reading.spelled_as_whole() or reading.spelled_as_unfinished()


def _opens_with_keyword(line: str, word: str, tokens: list[str], in_match: bool) -> bool:
    """Tell whether the `match` or `case` that opens a line is a keyword, and not a name as in `match = 1`."""
    if line == f"{word} ":
        return True
    if len(tokens) == 1:
        return False
    is_used_as_name = tokens[1][-1] in "=.,:(["
    return in_match or not is_used_as_name or tokens[-1] == ":"


def _closers(tokens: list[str]) -> str:
    """Return the brackets that would close all that the tokens leave open."""
    brackets: list[str] = []
    for token in tokens:
        if token in OPENERS:
            brackets.append(token)
        elif token in CLOSERS:
            brackets.pop()
    return "".join(reversed(brackets)).translate(str.maketrans("([{", ")]}"))


def _is_operand(token: str) -> bool:
    return bool(_OPERAND.fullmatch(token)) and not (keyword.iskeyword(token) or keyword.issoftkeyword(token))
