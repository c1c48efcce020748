"""Tells the language of an editor's text, which seldom comes with its file's name."""

import re

from codetune.completion.code import Code
from codetune.sources.languages import PYTHON, language_of_path

_NEAR = 20_000  # Characters on each side of the cursor.
_ONLY_IN_PYTHON = re.compile(
    r"^(?:from [\w.]+ import |import [a-z_][\w.]*(?: as \w+)?\r?$"
    r"|[ \t]*(?:async )?(?:def|class|if|elif|while|with|for \S.{0,200} in|except) \S.{0,200}:[ \t]*\r?$"
    r"|[ \t]*(?:async )?def \w[^\n]{0,200}\Z)",  # The signature that is being typed.
    re.MULTILINE,
)
_ONLY_IN_RUST = re.compile(
    r"^[ \t]*(?:pub(?:\(\w+\))? )?(?:async )?(?:fn \w+[<(]|impl[< ]|use \w+::|let mut )", re.MULTILINE
)


def language_of(code: Code) -> str | None:
    """Return the language as far as lexing needs it. Apart from Python and Rust, most quote as JavaScript does."""
    if is_surely_python(code):
        return PYTHON
    if language := language_of_path(code.path or ""):
        return language
    return "rust" if _is_near(_ONLY_IN_RUST, code) else None


def is_surely_python(code: Code) -> bool:
    """Go by the file's name if that tells, and otherwise ask for a statement that other languages lack.

    JSON, YAML, TOML and CSS can all pass for Python, and must not be given to a SPy model as SPy.
    """
    language = language_of_path(code.path or "")
    if language not in (None, "ipynb"):
        return language == PYTHON
    return _is_near(_ONLY_IN_PYTHON, code)


def _is_near(pattern: re.Pattern[str], code: Code) -> bool:
    return any(map(pattern.search, (code.prefix[-_NEAR:], (code.suffix or "")[:_NEAR])))
