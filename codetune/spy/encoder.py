"""Python to SPy, one logical line at a time.

No tree is built, which is what makes it fast. That is safe because the text must pass the syntax check: in
a valid program, a line's first token and its bracket depth settle what every other token means.
"""

import functools
import keyword
import re
from collections.abc import Iterable, Iterator

from codetune.spy import grammar
from codetune.spy.grammar import (
    BLOCK_END,
    BLOCK_START,
    CLOSERS,
    COMPOUND,
    CONCAT,
    DEPTH_CHANGES,
    LINE_SEP,
    OPENERS,
)
from codetune.spy.literals import lift, restore
from codetune.spy.syntax import check_syntax, check_text, error_at

try:
    from codetune.spy import compiled

    IS_COMPILED = True
except ImportError:  # No C compiler was found at install.
    IS_COMPILED = False

_ONE_TOKEN = rf"[(),\[\]{{}}#\"]|{grammar.NAME}|{grammar.NUMBER}|\.\.\.|->|(?:\*\*|//|<<|>>|[-+*/%@&|^<>=!:])=?|[^\s\\]"
TOKEN = re.compile(rf" *+({_ONE_TOKEN})")
_WORD = {text: name for name, text in grammar.WORDS.items() if text not in ("*", "**")}
_SPELLING = _WORD | {",": " "}
_STATEMENT = {text: name for name, text in grammar.STATEMENTS.items()}
_CONTEXTUAL = frozenset({"*", "**", "for", "import"})
_OPERAND_FOLLOWS = frozenset(["", *keyword.kwlist, *_SPELLING, *"([{:=*", ":="]) - {
    "True",
    "False",
    "None",
    "...",
}

# A run of names, brackets and the like, which need only lose their spaces; or else one token.
_KEYWORD = rf"(?:{'|'.join(keyword.kwlist)})(?![0-9A-Za-z_\x80-\U0010ffff])"
_RUN_OR_TOKEN = re.compile(
    rf'(?:[()\[\]{{}}, "]++|(?:(?<=\S)\.)?+(?!{_KEYWORD}){grammar.NAME}'
    rf"|=(?!=)|[-:+/%@&|^~](?![=>/])|[0-9]++(?![\w.]))++"
    rf"|{_ONE_TOKEN}"
)
_NEED_ALL_TOKENS = _CONTEXTUAL | {"async", ";", "#", "."}

_NOT_BRACKETS = bytes(set(range(256)) - set(b"()[]{}\n"))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"[{]}", b"(())")
_SHORT_LINE = 200
_SPACED_DOT = re.compile(r"\.(?<=\s\.)")
_INTEGER = re.compile(r"[0-9][0-9_]*")
_ADJACENT_STRINGS = re.compile(rf'"#*(?={grammar.STRING})')
_SPARE_SEPARATOR = re.compile(rf"{LINE_SEP}(?={BLOCK_END}|<\w+_stmt>|<async_keyword>)")


class LazyImportError(Exception):
    """Python 3.15's `lazy import` passes the syntax check, but SPy has no spelling for it."""


def encode(text: str) -> str:
    """Return the SPy form of a Python program. Raises a ValueError, with a position, if it does not parse."""
    text = text.removeprefix("\ufeff")
    check_text(text)
    # The compiled encoder gives None for a text that it leaves to the one in Python.
    spy, is_surely_valid = compiled.encode(text) if IS_COMPILED else (None, False)
    if not is_surely_valid:
        check_syntax(text)
    return encode_in_python(text) if spy is None else spy


def encode_in_python(text: str) -> str:
    """Encode a text that has passed the syntax check. This is the reference for the compiled encoder in c/."""
    lifted = lift(text)
    if lifted.unclosed:
        raise error_at(text, len(text) - len(lifted.unclosed), "this string is never closed")
    try:
        skeleton, open_blocks = encode_lines(logical_lines(lifted.skeleton))
    except LazyImportError:
        raise error_at(text, text.find("lazy"), "lazy imports are newer than Python 3.14") from None
    except LookupError:  # The fast parser gives a tab another width than Python does.
        raise error_at(text, max(text.find("\t"), 0), "tabs and spaces are mixed inconsistently") from None
    return finish(skeleton + BLOCK_END * open_blocks, lifted.literals)


def finish(skeleton: str, literals: list[str]) -> str:
    """Turn an encoded skeleton into SPy, by dropping spare separators and putting the literals back."""
    return restore(_SPARE_SEPARATOR.sub("", skeleton).replace("#", "#\n"), literals)


def encode_lines(lines: Iterable[tuple[int, str]]) -> tuple[str, int]:
    """Return the SPy skeleton of (indentation, text) pairs, and how many blocks are still open at its end."""
    out: list[str] = []
    headers: list[int] = []  # The indentation of each header whose block is open.
    in_match = [False]  # For the file and each open block, whether it is the body of a match statement.
    comments: list[int] = []  # Comments on their own lines wait to learn which block the next code is in.

    def close_blocks(indent: int) -> None:
        while headers and indent <= headers[-1]:
            headers.pop()
            in_match.pop()
            out.append(BLOCK_END)

    def place_comments(next_indent: int) -> None:
        for indent in comments:
            close_blocks(max(indent, next_indent))
            out.append("#")
        comments.clear()

    for indent, line in lines:
        if line == "#":
            comments.append(indent)
            continue
        if comments:
            place_comments(indent)
        if headers and indent <= headers[-1]:
            close_blocks(indent)
        if len(line) <= _SHORT_LINE:
            encoded = _encode_short_line(line, in_match[-1])
        else:
            encoded = encode_line(line, in_match[-1])
        out.append(encoded)
        if encoded.endswith(BLOCK_START):
            headers.append(indent)
            in_match.append(line.startswith("match"))
    place_comments(0)
    return "".join(out), len(headers)


def logical_lines(skeleton: str) -> Iterator[tuple[int, str]]:
    """Yield each logical line that is not blank, as its indentation and its text."""
    skeleton = skeleton.replace("\r\n", "\n").replace("\r", "\n")
    # For quick counting, this keeps only the line breaks and the brackets, all made round.
    brackets = skeleton.encode().translate(_ONE_KIND_OF_BRACKET, _NOT_BRACKETS).replace(b"()", b"")
    only_spaces = "\t" not in skeleton and "\f" not in skeleton
    depth = 0
    indent = 0
    parts: list[str] = []  # The rows so far of a logical line that has several.
    for line, marks in zip(skeleton.split("\n"), brackets.split(b"\n"), strict=True):
        code = line.lstrip()
        if not code and not parts:
            continue
        # A logical line starts here. If its first row is a lone backslash in column 0, the next gives the indentation.
        if not parts or (not indent and parts == ["\\"]):
            parts.clear()
            indent = len(line) - len(code)
            if not only_spaces:
                indent = len(line[:indent].rpartition("\f")[2].expandtabs())
        if marks:
            depth += len(marks) - 2 * marks.count(b")")  # The openers less the closers.
        if depth > 0 or code[-1:] == "\\":
            parts.append(code)
        elif not parts and code:
            yield indent, code
        else:
            if joined := " ".join([*parts, code]).replace("\\", " ").strip():
                yield indent, joined
            parts.clear()
    if joined := " ".join(parts).replace("\\", " ").strip():
        yield indent, joined


def encode_line(line: str, in_match: bool) -> str:
    """Encode the skeleton of one logical line. In a match statement, `case` is a keyword."""
    if in_match:
        return _encode_tokens(line, in_match)
    quick = _encode_runs(line)
    return _encode_tokens(line, in_match) if quick is None else quick


def _encode_runs(line: str) -> str | None:
    """Encode a line the quick way, in runs of names and brackets instead of tokens. That serves four lines in five.

    The result is None if the line needs `_encode_tokens`, as where a token's spelling depends on its place.
    """
    runs = _RUN_OR_TOKEN.findall(line)
    if not _NEED_ALL_TOKENS.isdisjoint(runs) or line.startswith(("type", "match", "case")):
        return None
    first = runs[0]
    opener = _STATEMENT.get(first, "")
    if opener:
        del runs[0]
    spelled = "".join(map(_WORD.get, runs, runs))  # A run that has no placeholder stays as it is.
    text = spelled.replace(" ", "").replace(",", " ")
    if text.count('"') > 1:
        text = _ADJACENT_STRINGS.sub(_with_concat, text)
    if first not in COMPOUND:
        return opener + text + LINE_SEP
    if text[-1] != ":":  # The body stands on the header's line.
        return None
    if first != "def":
        return opener + text[:-1] + BLOCK_START
    # `f(a b)` becomes `f a b`, unless it has type parameters.
    signature, arrow, result = text[:-1].partition("<arrow>")
    name, _, parameters = signature.partition("(")
    if "[" in name or parameters[-1:] != ")":
        return None
    return f"{opener}{name} {parameters[:-1]}{arrow}{result}{BLOCK_START}"


def _encode_tokens(line: str, in_match: bool) -> str:
    """Encode a line the general way: a header, a header with its body as in `if a: b`, or simple statements."""
    tokens = TOKEN.findall(line)
    if "." in line and _SPACED_DOT.search(line):
        tokens = _bracket_integers(tokens)
    comment = tokens.pop() if tokens[-1] == "#" else ""
    if tokens[-1] == ":":
        return _header(tokens[:-1]) + comment + BLOCK_START
    if in_match or tokens[0] in COMPOUND or tokens[0] == "async":
        colon = header_colon(tokens)
        body = _simple_statements(tokens[colon + 1 :])
        return _header(tokens[:colon]) + BLOCK_START + body + comment + BLOCK_END
    return _simple_statements(tokens) + (comment or LINE_SEP)  # A comment needs no separator after it.


_encode_short_line = functools.lru_cache(4096)(encode_line)  # Nearly half of all lines repeat a recent one.


def _bracket_integers(tokens: list[str]) -> list[str]:
    """Turn `1 .real` into `(1).real`, the same tree, because without its space it would be a float."""
    out: list[str] = []
    for token in tokens:
        if token == "." and out and _INTEGER.fullmatch(out[-1]):
            out[-1:] = ["(", out[-1], ")"]
        out.append(token)
    return out


def header_colon(tokens: list[str]) -> int:
    """Return the index of the colon that ends a header, or the number of tokens if there is none."""
    depth = 0
    open_lambdas = 0
    for index, token in enumerate(tokens):
        depth += DEPTH_CHANGES.get(token, 0)
        if depth == 0 and token == "lambda":
            open_lambdas += 1
        elif depth == 0 and token == ":":
            if not open_lambdas:
                return index
            open_lambdas -= 1
    return len(tokens)


def _header(tokens: list[str]) -> str:
    """Encode the header of a block, given without its colon."""
    first = tokens[0]
    rest = tokens[1:]
    if first == "async":
        return _SPELLING[first] + _header(rest)
    if first == "def":
        return _STATEMENT[first] + _signature(rest)
    if first == "for":  # `_expression` must see the `for`, to spell the target's commas and its `in`.
        return _STATEMENT[first] + _expression(tokens).removeprefix(_SPELLING[first])
    if first == "except" and rest[:1] == ["*"]:
        first = "except*"
        rest = rest[1:]
    return _STATEMENT[first] + _expression(rest)


def _signature(tokens: list[str]) -> str:
    """Encode what follows `def`. The brackets of the parameters stay only if they hold a comment."""
    start = grammar.after_bracket(tokens, 1) if tokens[1] == "[" else 1
    end = grammar.after_bracket(tokens, start)
    parameters = tokens[start + 1 : end - 1]
    if "#" in parameters:
        return _expression(tokens)
    return _expression([*tokens[:start], ",", *parameters, *tokens[end:]])


def _simple_statements(tokens: list[str]) -> str:
    if ";" not in tokens:
        return _simple_statement(tokens)
    statements: list[list[str]] = [[]]
    for token in tokens:
        if token == ";":
            statements.append([])
        else:
            statements[-1].append(token)
    return LINE_SEP.join(_simple_statement(statement) for statement in statements if statement)


def _simple_statement(tokens: list[str]) -> str:
    first = tokens[0]
    if first == "from":
        return _import_from(tokens)
    if first in ("import", "assert", "del") or (first == "type" and _names_an_alias(tokens)):
        return _STATEMENT[first] + _expression(tokens[1:])
    return _expression(tokens)


def _names_an_alias(tokens: list[str]) -> bool:
    """Tell whether a statement's first word, `type`, is the keyword of `type X = ...` and not a plain name."""
    return (
        len(tokens) > 1
        and re.fullmatch(grammar.NAME, tokens[1]) is not None
        and not keyword.iskeyword(tokens[1])
    )


def _import_from(tokens: list[str]) -> str:
    """Encode `from m import (a, b)` as `<import_from_stmt>m a b`. The brackets stay only if they hold a comment."""
    middle = tokens.index("import")
    module = "".join(tokens[1:middle])
    names = tokens[middle + 1 :]
    if names[0] == "(" and "#" not in names:
        names = names[1:-2] if names[-2] == "," else names[1:-1]
    start = _STATEMENT["from __future__ import"] if module == "__future__" else _STATEMENT["from"] + module
    return f"{start} {_expression(names)}"


def _expression(tokens: list[str]) -> str:
    simple = _CONTEXTUAL.isdisjoint(tokens)
    text = "".join(map(_SPELLING.get, tokens, tokens) if simple else _spell_in_context(tokens))
    return _ADJACENT_STRINGS.sub(_with_concat, text) if text.count('"') > 1 else text


def _with_concat(found: re.Match[str]) -> str:
    return found[0] + CONCAT


def _spell_in_context(tokens: list[str]) -> Iterator[str]:
    """Yield each token's spelling. `for a, b in c` is `<for>a,b c`, and only a binary star gets a placeholder."""
    depth = 0
    previous = ""
    targets: list[int] = []  # The depth of each `for` that still waits for its `in`.
    for token in tokens:
        spelled = _SPELLING.get(token, token)
        if token in OPENERS:
            depth += 1
        elif token in CLOSERS:
            depth -= 1
        elif token == "for":
            targets.append(depth)
        elif token in (",", "in") and targets and targets[-1] == depth:
            spelled = "," if token == "," else " "
            if token == "in":
                targets.pop()
        elif token in ("*", "**") and previous not in _OPERAND_FOLLOWS:
            spelled = "<times>" if token == "*" else "<power>"
        elif token == "import":
            raise LazyImportError
        if token != "#":
            previous = token
        yield spelled
