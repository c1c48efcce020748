"""Finds a benchmark's prompts and solutions in documents, and the validation split of a shard folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from codetune.arrays import Array
from codetune.errors import CodetuneError
from codetune.preprocess.dedup.exact import NONE
from codetune.preprocess.dedup.known import standing_of, text_key
from codetune.preprocess.dedup.minhash import NearSet, shingles_of, signatures_of
from codetune.sources.document import Document

SHORTEST = 40  # Characters, without white space. Anyone might write a shorter one, such as `return x + y`.

# A shingle is the hash of five words in a row. A RUN summarises all the shingles of one document: the lowest, how many
# come before the lowest, how many there are, and their sum.
RUN = np.dtype([("lowest", "<u8"), ("before", "<i8"), ("length", "<i8"), ("sum", "<u8")])

_FEWEST_SHINGLES = 8
_FIELDS = ("prompt", "canonical_solution", "text", "code", "solution", "question", "content")
_DOCSTRING = re.compile(r"""("{3}|'{3})(.*?)\1""", re.DOTALL)


class Benchmarks:
    def __init__(self, passages: list[str]) -> None:
        from ahocorasick_rs import AhoCorasick, MatchKind

        self._search = AhoCorasick(passages, MatchKind.LeftmostFirst)

    def found_in(self, text: str) -> bool:
        return bool(self._search.find_matches_as_indexes(_squeezed(text)))


@dataclass(frozen=True)
class HeldOut:
    """The validation documents of other folders. They are compared by their words, which SPy keeps."""

    keys: Array  # The sorted keys of their texts.
    near: NearSet  # Finds near copies of them.
    runs: Array  # Their RUNs, sorted.

    def found_in(self, documents: list[Document]) -> list[bool]:
        """Tell for each document whether it is a near or exact copy of a held-out one, or contains one whole."""
        shingles = [shingles_of(document.text) for document in documents]
        near_matches = self.near.find(signatures_of(shingles))
        lowest = np.ascontiguousarray(self.runs["lowest"])
        return [
            near_match != NONE
            or standing_of(self.keys, text_key(str(document.content_hash))) is not None
            or self._holds(its_shingles, lowest)
            for document, its_shingles, near_match in zip(documents, shingles, near_matches, strict=True)
        ]

    def _holds(self, shingles: Array, lowest: Array) -> bool:
        """Tell whether a document's shingles contain all those of a held-out document, in a row.

        `lowest` has the lowest shingle of each RUN. Where one occurs, the shingles around it must have the RUN's sum.
        """
        firsts = lowest.searchsorted(shingles)
        lasts = lowest.searchsorted(shingles, "right")
        sums_before = np.append(np.uint64(0), shingles.cumsum())
        for position in np.flatnonzero(firsts < lasts):
            runs = self.runs[firsts[position] : lasts[position]]
            starts = position - runs["before"]
            ends = starts + runs["length"]
            totals = sums_before.take(ends, mode="clip") - sums_before.take(starts, mode="clip")
            if (totals == runs["sum"]).any():
                return True
        return False


def runs_of(shingles: list[Array]) -> Array:
    """Summarise each document's shingles as a RUN, unless it has too few to be told from chance."""
    runs = [
        (run.min(), run.argmin(), len(run), run.sum()) for run in shingles if len(run) >= _FEWEST_SHINGLES
    ]
    return np.array(runs, RUN)


def passages_of(records: Iterable[dict[str, Any]], name: str) -> set[str]:
    """Return the benchmark `name`'s prompts and solutions, and the prompts' docstrings, which a renamed copy keeps."""
    texts = []
    for record in records:
        fields = {key.strip().lower(): value for key, value in record.items() if isinstance(value, str)}
        texts += [fields[field] for field in _FIELDS if field in fields]
        texts += [found[2] for found in _DOCSTRING.finditer(fields.get("prompt", ""))]
    if passages := {passage for passage in map(_squeezed, texts) if len(passage) >= SHORTEST}:
        return passages
    raise CodetuneError(
        f"{name} has no text of {SHORTEST} characters or more in a column called {', '.join(_FIELDS)}. "
        "Pass --decontaminate a benchmark such as HumanEval or MBPP, or a shard folder."
    )


def _squeezed(text: str) -> str:
    return "".join(text.split())
