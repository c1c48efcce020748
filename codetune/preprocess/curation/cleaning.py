"""--clean-responses: takes print calls, assert statements and full-line comments out of Python answers."""

import functools
import re
from typing import Any

from codetune.sources.document import Document
from codetune.sources.languages import PYTHON, canonical
from codetune.spy.equivalence import parse_by_libcst
from codetune.spy.syntax import is_python

_FENCED = re.compile(
    r"^(?P<open>[ \t]*(?P<fence>`{3,}+|~{3,}+)[ \t]*(?P<language>[\w+#-]*)[^\n`]*+\n)(?P<code>.*?)"
    r"(?P<close>^[ \t]*(?P=fence)[`~]*[ \t\r]*(?:\n|\Z)|\Z)",
    re.MULTILINE | re.DOTALL,
)
_WORTH_PARSING = re.compile(r"print|assert|#")
_INDENTED = re.compile(r"(?:[ \t]*(?:#[^\n]*)?\r?\n)*+[ \t]")
_SURELY_CODE = re.compile(r"^[^#\n]*(?:[=(]|\b(?:import|return|assert)\b)", re.MULTILINE)
_BLOCK = "if 1:\n"


def clean_answers(document: Document) -> str | None:
    """Clean a conversation's answers, and return the reason to drop it if one held nothing else."""
    assert document.conversation
    messages = [
        message | {"content": clean(message["content"], document.language)}
        if message["role"] == "assistant" and "content" in message
        else message
        for message in document.conversation.messages
    ]
    document.change(document.conversation._replace(messages=messages), "responses_cleaned")
    return None if document.conversation.is_answered else "no_answer"


def clean(answer: str, language: str | None = None) -> str:
    """Clean the Python in an answer: the whole answer if it is code, and else each fenced block.

    A block that ends up empty is removed. Code that no fence labels is taken to be in `language`, or else Python.
    """
    default_language = language or PYTHON
    if default_language == PYTHON and is_python(answer):
        return _cleaned(answer, is_labelled=False)

    def cleaned_block(found: re.Match[str]) -> str:
        if canonical(found["language"] or default_language) != PYTHON:
            return found[0]
        code = _cleaned(found["code"], is_labelled=bool(found["language"]))
        is_emptied = code != found["code"] and not code.strip()
        return "" if is_emptied else found["open"] + code + found["close"]

    cleaned, block_count = _FENCED.subn(cleaned_block, answer)
    if block_count or default_language != PYTHON:
        return cleaned
    return _cleaned(answer, is_labelled=False)  # It may be an indented body, which does not parse by itself.


def _cleaned(code: str, is_labelled: bool) -> str:
    """Clean a piece of code, or return it as it is if it does not parse.

    `is_labelled` says that a fence calls it Python. Other text must look like code, since a heading parses too.
    """
    if not _WORTH_PARSING.search(code) or not (is_labelled or _SURELY_CODE.search(code)):
        return code
    # Indented code, such as a function's body, parses only under a header.
    wrapper = _BLOCK if _INDENTED.match(code) else ""
    module = parse_by_libcst(wrapper + code) if is_python(wrapper + code) else None
    try:
        return code if module is None else str(module.visit(_cleaner()).code).removeprefix(wrapper)
    except RecursionError:
        return code


@functools.cache
def _cleaner() -> Any:
    """Return a libcst transformer that removes print calls, asserts and full-line comments."""
    import libcst  # A third of a second, which only this option should cost.
    from libcst import matchers

    unwanted = matchers.Assert() | matchers.Expr(matchers.Call(func=matchers.Name("print")))

    class Cleaner(libcst.CSTTransformer):
        """libcst itself puts `pass` into a block that is left empty."""

        def on_leave(self, original_node: Any, updated_node: Any) -> Any:
            node = updated_node
            if isinstance(node, libcst.EmptyLine) and node.comment:
                return libcst.RemoveFromParent()
            if isinstance(node, libcst.SimpleStatementLine | libcst.SimpleStatementSuite):
                body = [statement for statement in node.body if not matchers.matches(statement, unwanted)]
                if not body and isinstance(node, libcst.SimpleStatementLine):
                    return libcst.RemoveFromParent()
                if len(body) < len(node.body):
                    if body:  # The statement that is now last must not keep its semicolon.
                        body[-1] = body[-1].with_changes(semicolon=libcst.MaybeSentinel.DEFAULT)
                    return node.with_changes(body=body)
            return node

    return Cleaner()
