"""Scores models on the completion benchmark, each with retrieval and without, and compares them."""

import statistics
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein
from transformers import set_seed

from codetune.completion.policy import policy_of
from codetune.evaluate.figures import Typing
from codetune.evaluate.gaps import Gap, by_file
from codetune.evaluate.intervals import Estimate, difference
from codetune.evaluate.settings import EvaluateSettings
from codetune.evaluate.typist import TypedGap, Typist, Way, without_layout
from codetune.inference.generator import Generator
from codetune.progress import OnProgress, Progress

# The two ways of completing. Each is the suffix of its fields in `Scores`, as in `exact_match_alone`.
_WITH_RETRIEVAL = ""
_ALONE = "_alone"
_WAYS = (_WITH_RETRIEVAL, _ALONE)


@dataclass(frozen=True)
class Completions:
    typing: Typing
    lines: list[str]  # The whole line that is suggested at the start of each gap.

    @property
    def similarities(self) -> list[float]:
        return [
            Levenshtein.normalized_similarity(without_layout(line), without_layout(gap.middle))
            for line, gap in zip(self.lines, self.typing.gaps, strict=True)
        ]

    def figures(self) -> dict[str, float | None]:
        return {
            "characters_saved": self.typing.characters_saved().value,
            "right": self.typing.right(),
            "exact_match": statistics.fmean(self.typing.exact),
            "edit_similarity": statistics.fmean(self.similarities),
        }

    def gains_over(self, other: "Completions") -> dict[str, Estimate]:
        files = [gap.file for gap in self.typing.gaps]
        return {
            "characters_saved": self.typing.gain_over(other.typing),
            "exact_match": difference(self.typing.exact, other.typing.exact, files),
            "edit_similarity": difference(self.similarities, other.similarities, files),
        }


def complete(
    generator: Generator, gaps: list[Gap], settings: EvaluateSettings, on_progress: OnProgress
) -> tuple[dict[str, Completions], bool]:
    """Return the completions in both ways, and whether the model saw the text after the gaps."""
    policy = policy_of(
        settings.suffix, retrieval_tokens=settings.retrieval_tokens, min_confidence=settings.min_confidence
    )
    typist = Typist(generator, policy, settings)
    asked = [Way(retrieves=way == _WITH_RETRIEVAL, confidences=[policy.min_confidence]) for way in _WAYS]
    typed: dict[str, list[TypedGap]] = {way: [] for way in _WAYS}
    lines: dict[str, list[str]] = {way: [] for way in _WAYS}
    set_seed(settings.seed)
    for of_file in by_file(gaps):
        for way, of_way in zip(_WAYS, typist.type_gaps(of_file, asked), strict=True):
            typed[way] += of_way
            lines[way] += [typist.whole_line(gap, retrieves=way == _WITH_RETRIEVAL) for gap in of_file]
        on_progress(Progress(f"Typing with {generator.files.id}", len(lines[_ALONE]), len(gaps), "lines"))
    ways = {way: Completions(Typing(gaps, typed[way], policy.min_confidence), lines[way]) for way in _WAYS}
    return ways, typist.sees_suffix


def records_of(ways: dict[str, Completions]) -> list[dict[str, Any]]:
    """Return a record for each gap, with its true line and the line that each way suggested."""
    return [
        {"path": gap.path, "line": gap.line, "truth": gap.middle}
        | {f"completion{way}": completions.lines[number] for way, completions in ways.items()}
        for number, gap in enumerate(ways[_WITH_RETRIEVAL].typing.gaps)
    ]


def figures_of(ways: dict[str, Completions], first: dict[str, Completions]) -> dict[str, Any]:
    """Return the fields of a model's `Scores`, given its completions and the `first` model's, which may be the same.

    Gains are over the first model without retrieval. Differences compare with it like for like, in each way.
    """
    figures: dict[str, Any] = {}
    gains: dict[str, Estimate] = {}
    differences: dict[str, Estimate] = {}
    for way, completions in ways.items():
        figures |= _named(completions.figures(), way)
        if completions is not first[_ALONE]:
            gains |= _named(completions.gains_over(first[_ALONE]), way)
        if ways is not first:
            differences |= _named(completions.gains_over(first[way]), way)
    gaps = ways[_WITH_RETRIEVAL].typing.gaps
    return figures | {
        "gains": gains,
        "differences": differences or None,
        "verdicts": {name: _verdict_on(gain) for name, gain in gains.items()},
        "gaps": len(gaps),
        "files": len({gap.file for gap in gaps}),
    }


def _named(figures: dict[str, Any], way: str) -> dict[str, Any]:
    return {name + way: figure for name, figure in figures.items()}


def _verdict_on(gain: Estimate) -> str:
    if gain.is_sure_gain:
        return "better"
    return "worse" if gain.is_sure_loss else "too little to tell"
