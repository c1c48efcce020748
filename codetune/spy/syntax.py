"""Says whether a text is Python, by the 3.14 grammar whichever interpreter runs this."""

import ast
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import ast_serialize

T = TypeVar("T")

MAX_CHARACTERS = 4_000_000

# The parser recurses once for each link of a chain such as a+b+c or a.b().c, and each link needs a symbol.
_NOT_LINKS = bytes(set(range(256)) - set(b"+-*/%@&|^<>.([:"))
_STACK_PER_LINK = 2048
_STACK_BLOCK = 16 << 20
_LINKS_ANY_STACK_HOLDS = 4_000
_LINE_BREAK = re.compile(r"\r\n?|\n")
# The fast parser rejects `raise;` and some statements that open with a name `match`. There, CPython judges.
_MISREAD = re.compile(r"\braise[\s\\]*+;|(?:^|[;:\r\n])[ \t\f]*+match\b")
_stack_size_lock = threading.Lock()


class SourceError(ValueError):
    """Bad Python or bad SPy, with its position. Lines and columns count from 1."""

    def __init__(self, reason: str, line: int, column: int) -> None:
        super().__init__(reason, line, column)
        self.reason = reason
        self.line = line
        self.column = column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.reason}"


def count_lines(text: str) -> int:
    """Count the line breaks, as Python does."""
    return len(_LINE_BREAK.findall(text))


def error_at(text: str, offset: int, reason: str) -> SourceError:
    lines = _LINE_BREAK.split(text[:offset])
    return SourceError(reason, len(lines), len(lines[-1]) + 1)


def check_text(text: str, limit: int = MAX_CHARACTERS) -> None:
    """Raise a SourceError for a text that no parser should be given."""
    if len(text) > limit:
        raise error_at(text, limit, f"the text is longer than {limit:,} characters")
    if "\0" in text:
        raise error_at(text, text.index("\0"), "source code cannot hold a null character")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise error_at(text, error.start, "source code cannot hold a lone surrogate") from None


def check_syntax(text: str, limit: int = MAX_CHARACTERS) -> None:
    """Raise a SourceError unless `text` parses."""
    check_text(text, limit)
    # `skip_function_bodies` only leaves them out of the tree, which is not used. Their errors are still reported.
    _tree, errors, *_ = with_stack_for(
        text, lambda: ast_serialize.parse("<text>", text, skip_function_bodies=True, python_version=(3, 14))
    )
    for found in errors:
        # CPython's parser takes a repeated keyword argument; only its compiler objects.
        if found.get("blocker") and not found["message"].startswith("Duplicate keyword"):
            if _MISREAD.search(text) and parse_by_cpython(text):
                return
            raise SourceError(found["message"], found["line"], max(found["column"], 1))


def parse_by_cpython(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def is_python(text: str) -> bool:
    try:
        check_syntax(text)
    except SourceError:
        return False
    return True


def with_stack_for(text: str, parse: Callable[[], T]) -> T:
    """Run a recursive native parser where `text` cannot overflow its stack. Unused stack costs no memory."""
    links = len(text.encode().translate(None, _NOT_LINKS))
    if links <= _LINKS_ANY_STACK_HOLDS:
        return parse()
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            blocks = links * _STACK_PER_LINK // _STACK_BLOCK + 1
            usual = threading.stack_size(blocks * _STACK_BLOCK)
            try:
                result = thread.submit(parse)
            finally:
                threading.stack_size(usual)
        return result.result()
