"""Decides whether a SPy model is given an editor's text as SPy. JSON, YAML, TOML and CSS can all pass for Python."""

import re

from codetune.inference.code import Code
from codetune.sources.languages import PYTHON, language_of_path

_NEAR = 20_000  # Characters on each side of the cursor.
_ONLY_IN_PYTHON = re.compile(
    r"^(?:from [\w.]+ import |import [a-z_][\w.]*(?: as \w+)?\r?$"
    r"|[ \t]*(?:async )?(?:def|class|if|elif|while|with|for \S.{0,200} in|except) \S.{0,200}:[ \t]*\r?$"
    r"|[ \t]*(?:async )?def \w[^\n]{0,200}\Z)",  # The signature that is being typed.
    re.MULTILINE,
)


def is_surely_python(code: Code) -> bool:
    """Go by the file's name if that tells, and otherwise ask for a statement that other languages lack."""
    language = language_of_path(code.path or "")
    if language not in (None, "ipynb"):
        return language == PYTHON
    return any(map(_ONLY_IN_PYTHON.search, (code.prefix[-_NEAR:], (code.suffix or "")[:_NEAR])))
