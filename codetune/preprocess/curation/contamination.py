"""Finds a benchmark's prompts and solutions in documents, whatever the white space."""

import re
from collections.abc import Iterable
from typing import Any

from codetune.errors import CodetuneError

SHORTEST = 40  # Characters, without white space. Anyone might write a shorter one, such as `return x + y`.

_FIELDS = ("prompt", "canonical_solution", "text", "code", "solution", "question", "content")
_DOCSTRING = re.compile(r"""("{3}|'{3})(.*?)\1""", re.DOTALL)


class Benchmarks:
    def __init__(self, passages: list[str]) -> None:
        from ahocorasick_rs import AhoCorasick, MatchKind

        self._search = AhoCorasick(passages, MatchKind.LeftmostFirst)

    def found_in(self, text: str) -> bool:
        return bool(self._search.find_matches_as_indexes(_squeezed(text)))


def passages_of(records: Iterable[dict[str, Any]], name: str) -> set[str]:
    """Each prompt and solution, and each docstring of a prompt, which a copy keeps when it renames the function."""
    texts = []
    for record in records:
        fields = {key.strip().lower(): value for key, value in record.items() if isinstance(value, str)}
        texts += [fields[field] for field in _FIELDS if field in fields]
        texts += [found[2] for found in _DOCSTRING.finditer(fields.get("prompt", ""))]
    if passages := {passage for passage in map(_squeezed, texts) if len(passage) >= SHORTEST}:
        return passages
    raise CodetuneError(
        f"{name} has no text of {SHORTEST} characters or more in a column called {', '.join(_FIELDS)}. "
        "Pass --decontaminate a benchmark such as HumanEval or MBPP."
    )


def _squeezed(text: str) -> str:
    return "".join(text.split())
