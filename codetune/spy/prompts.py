"""Encodes unfinished Python, for a model to go on from."""

import itertools
import keyword
import re
from dataclasses import dataclass

from codetune.spy import grammar
from codetune.spy.encoder import TOKEN, LazyImportError, encode_lines, finish, header_colon, logical_lines
from codetune.spy.grammar import BLOCK_END, BLOCK_START, CLOSERS, COMPOUND, LINE_SEP, OPENERS, depth_change
from codetune.spy.literals import lift, restore
from codetune.spy.syntax import SourceError, check_syntax, check_text, count_lines, error_at

_CURSOR = "\U0010fffd"  # A name that marks where the prompt ends, while the rest of its line is made up.
_STATEMENT_FOLLOWS = (LINE_SEP, "<async_keyword>", *grammar.STATEMENTS)
_NO_NAME_FOLLOWS = tuple("< ([{)]}.:=+-/%&|^@#")
_WORD = re.compile(rf"{grammar.NAME}|{grammar.NUMBER}")
# Not yet a token of SPy, so the model writes it anew.
_HALF_A_TOKEN = re.compile(
    r"(?:!|(?<![\w.])async(?: +(?:de?|fo?|wi?t?)?)?|(?<=[\d.])(?<![A-Za-z_]\d)[eE][-+])\Z"
)
_LONE_STRING = re.compile(rf"{grammar.STRING} *")


@dataclass(frozen=True)
class Prompt:
    """`spy` leaves its blocks and brackets open. If `follows` is not empty, one of its texts must come next.

    A finished line cannot simply end in <line_sep>, which the next statement may leave out.
    """

    spy: str
    follows: tuple[str, ...] = ()


def encode_prompt(text: str) -> Prompt:
    """Raises a ValueError, with a position, unless `text` is how some Python program could start."""
    text = text.removeprefix("\ufeff")
    check_text(text)
    lifted = lift(text)
    if not lifted.unclosed and (half := _HALF_A_TOKEN.search(lifted.skeleton[-20:])):
        return encode_prompt(text[: -len(half[0])])
    skeleton = lifted.skeleton + '"' * bool(lifted.unclosed)
    _check_start(skeleton, [*lifted.literals, '""'])
    try:
        encoded, follows = _encode(skeleton.replace("\r\n", "\n").replace("\r", "\n"), bool(lifted.unclosed))
    except (LookupError, ValueError, LazyImportError):
        raise error_at(text, len(text), "no Python statement starts as this line does") from None
    literals = [*lifted.literals, lifted.unclosed]
    if skeleton.endswith("#"):  # The comment goes on.
        return Prompt(finish(encoded[: encoded.rindex("#") + 1], literals).removesuffix("\n"))
    return Prompt(finish(encoded, literals), follows)


def _check_start(skeleton: str, literals: list[str]) -> None:
    """Only the last line of code may fail to parse, and not for being prose."""
    code = skeleton.rstrip(" \t\f\r\n#\\")
    last_line = max(code.rfind("\n"), code.rfind("\r")) + 1
    try:
        check_syntax(restore(skeleton, literals))
    except SourceError as error:
        tokens = TOKEN.findall(code[last_line:])
        if tokens and any(word.startswith(tokens[-1]) for word in keyword.kwlist):
            tokens.pop()
        words = list(map(_is_operand, tokens))
        is_prose = any(one and other for one, other in itertools.pairwise(words))
        if is_prose or error.line <= count_lines(restore(code[:last_line], literals)):
            raise


def _is_operand(token: str) -> bool:
    return bool(_WORD.fullmatch(token)) and not (keyword.iskeyword(token) or keyword.issoftkeyword(token))


def _encode(skeleton: str, in_string: bool) -> tuple[str, tuple[str, ...]]:
    lines = list(logical_lines(skeleton))
    margin = skeleton.rpartition("\n")[2]
    indent, last = lines[-1] if lines else (0, "#")
    if lines[1:] and _is_match(lines, indent) and "case".startswith(last.rstrip()):
        return _up_to_cursor([*lines[:-1], (indent, f"case {_CURSOR}:")]), ()
    is_open = depth_change(last) > 0 or skeleton.rstrip().endswith("\\")
    is_docstring = _LONE_STRING.fullmatch(last) is not None and not in_string
    is_header = last.rstrip(" #").endswith(":") and (last.startswith(("match", "case")) or last.endswith("#"))
    is_import = last.startswith("from ") and last.rstrip().endswith(")")
    if is_open or (margin.strip() and not (is_docstring or is_header or is_import or last.endswith("#"))):
        encoded = _up_to_cursor([*lines[:-1], (indent, _completed(last, _is_match(lines, indent)))])
        return encoded, _follows(TOKEN.findall(last), spaced=skeleton[-1].isspace())

    # The last line is finished. Indentation after it says which block goes on; without any, the model decides.
    is_indented = margin.isspace()
    next_indent = len(margin.expandtabs()) if is_indented else indent
    if last.rstrip(" #").endswith(":"):
        next_indent = indent + 1
    encoded = _up_to_cursor(
        [*lines, (next_indent, f"case {_CURSOR}:" if _is_match(lines, next_indent) else _CURSOR)]
    )
    if not encoded.endswith(LINE_SEP):
        return encoded, ()
    may_close = not is_indented and not is_docstring
    return encoded.removesuffix(LINE_SEP), (*_STATEMENT_FOLLOWS, *[BLOCK_END] * may_close)


def _is_match(lines: list[tuple[int, str]], indent: int) -> bool:
    """Whether a line at `indent` would stand directly in a match statement."""
    parent = next((line for margin, line in reversed(lines) if margin < indent and line != "#"), "")
    return parent.startswith("match")


def _up_to_cursor(lines: list[tuple[int, str]]) -> str:
    encoded = encode_lines(lines)[0]
    return encoded[: encoded.rindex(_CURSOR)]


def _completed(line: str, in_match: bool) -> str:
    """Half a line, then the cursor, then whatever makes it look whole to the encoder."""
    tokens = TOKEN.findall(line)
    open_brackets: list[str] = []
    for token in tokens:
        if token in OPENERS:
            open_brackets.append(token)
        elif token in CLOSERS:
            open_brackets.pop()
    first = tokens[tokens[0] == "async"]
    is_soft_header = in_match or (first == "match" and len(tokens) > 1 and tokens[1][-1] not in "=.,:([")
    ending = "".join(reversed(open_brackets)).translate(str.maketrans("([{", ")]}"))
    if first == "def" and "(" not in tokens:  # The cursor is part of the name.
        return f"{line.rstrip()}{' ' * (tokens[-1] == first)}{_CURSOR}{ending}():"
    if first == "from" and "import" not in tokens:
        ending += " import _"
    if (first in COMPOUND or is_soft_header) and header_colon(tokens) == len(tokens):
        ending += ":"
    return f"{line} {_CURSOR}{ending}"


def _follows(tokens: list[str], spaced: bool) -> tuple[str, ...]:
    if "def" in tokens[:2] and tokens[-1] == ")" and depth_change("".join(tokens)) == 0:
        return BLOCK_START, "<arrow>"
    return _NO_NAME_FOLLOWS if spaced and _is_operand(tokens[-1]) else ()
