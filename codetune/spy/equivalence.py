"""Compares two programs by their syntax trees, under `ast` or libcst."""

import ast
import dataclasses
import re
from typing import Any

from codetune.spy.encoder import logical_lines
from codetune.spy.literals import lift
from codetune.spy.syntax import parse_by_cpython

_LONGEST_LINE = 2000  # libcst recurses along a chain of operators, and a long one crashes it.
_LAYOUT = re.compile("whitespace|lpar|rpar|semicolon|leading_lines|lines_after|header|footer|indent|newline")


def same_program(original: str, other: str) -> bool | None:
    """Tell whether trees, strings and comments agree. None if neither `ast` nor libcst can read `original`."""
    if lift(original).literals != lift(other).literals:
        return False
    for tree in (_by_ast, _by_libcst):  # libcst knows syntax that is newer than this interpreter.
        if (expected := tree(original)) is not None:
            return bool(tree(other) == expected)
    return None


def _by_ast(text: str) -> str | None:
    try:
        return ast.dump(tree) if (tree := parse_by_cpython(text)) else None
    except RecursionError:
        return None


def parse_by_libcst(text: str) -> Any:
    """Return the module, or None if libcst rejects it or might crash on it."""
    import libcst

    if any(len(line) > _LONGEST_LINE for _, line in logical_lines(lift(text).skeleton)):
        return None
    try:
        return libcst.parse_module(text)
    except Exception:  # Beside syntax errors it raises others, as for t"a" t"b".
        return None


def _by_libcst(text: str) -> Any:
    """Return the program's tree as nested lists, without what only concerns its layout."""
    import libcst

    def statements(nodes: Any) -> list[Any]:
        lines = [node.body if isinstance(node, libcst.SimpleStatementLine) else [node] for node in nodes]
        return [meaning(node) for line in lines for node in line]

    def meaning(node: Any) -> Any:
        if isinstance(node, libcst.Module | libcst.BaseSuite):
            return statements(node.body)
        if isinstance(node, libcst.ImportAlias):  # Its comma goes with the import's brackets.
            return meaning(node.name), meaning(node.asname)
        if isinstance(node, libcst.CSTNode):
            names = [field.name for field in dataclasses.fields(node) if not _LAYOUT.search(field.name)]
            return type(node).__name__, [meaning(getattr(node, name)) for name in names]
        return [meaning(item) for item in node] if isinstance(node, list | tuple) else node

    try:
        return meaning(parse_by_libcst(text))
    except RecursionError:
        return None
