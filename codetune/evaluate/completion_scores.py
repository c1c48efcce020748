"""Scores models on the completion benchmark, each with retrieval and without, and compares them."""

import statistics
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein
from transformers import set_seed

from codetune.completion.policy import policy_of
from codetune.evaluate.completion import GapFiller, is_exact, without_layout
from codetune.evaluate.gaps import Gap
from codetune.evaluate.intervals import Estimate, difference
from codetune.evaluate.settings import EvaluateSettings
from codetune.inference.generator import Generator
from codetune.progress import OnProgress, Progress

Marks = dict[str, list[float]]  # For each figure, every gap's value.


@dataclass(frozen=True)
class Completions:
    with_retrieval: list[str]
    alone: list[str]
    sees_suffix: bool

    def marks(self, gaps: list[Gap]) -> Marks:
        return marks_of(self.with_retrieval, gaps) | marks_of(self.alone, gaps, "_alone")

    def records(self, gaps: list[Gap]) -> list[dict[str, Any]]:
        return [
            {
                "path": gap.path,
                "line": gap.line,
                "kind": gap.kind,
                "truth": gap.middle,
                "completion": answer,
                "completion_alone": answer_alone,
            }
            for gap, answer, answer_alone in zip(gaps, self.with_retrieval, self.alone, strict=True)
        ]


def complete(
    generator: Generator, gaps: list[Gap], settings: EvaluateSettings, on_progress: OnProgress
) -> Completions:
    filler = GapFiller(
        generator, policy_of(settings.suffix, retrieval_tokens=settings.retrieval_tokens), settings
    )
    set_seed(settings.seed)
    alone = [""] * len(gaps)
    with_retrieval = [""] * len(gaps)
    # Neighbours share the index of their repository and the model's cache.
    order = sorted(enumerate(gaps), key=lambda pair: (pair[1].repo or "", pair[1].path or "", pair[1].line))
    for done, (number, gap) in enumerate(order, 1):
        alone[number] = filler.answer(gap, retrieves=False)
        with_retrieval[number] = (
            filler.answer(gap, retrieves=True) if gap.context or gap.repository else alone[number]
        )
        on_progress(Progress(f"Completing with {generator.files.id}", done, len(gaps), "gaps"))
    return Completions(with_retrieval, alone, filler.sees_suffix)


def marks_of(answers: list[str], gaps: list[Gap], ending: str = "") -> Marks:
    pairs = list(zip(answers, gaps, strict=True))
    return {
        f"exact_match{ending}": [float(is_exact(answer, gap)) for answer, gap in pairs],
        f"edit_similarity{ending}": [
            Levenshtein.normalized_similarity(without_layout(answer), without_layout(gap.middle))
            for answer, gap in pairs
        ],
    }


def figures_of(marks: Marks, first: Marks, files: list[Hashable]) -> dict[str, Any]:
    """Return the fields of a model's `Scores`. `first` has the marks of the model that the others are compared with."""
    figures: dict[str, Any] = {name: statistics.fmean(values) for name, values in marks.items()}
    gains = {}
    for name, values in marks.items():
        baseline = first[name.removesuffix("_alone") + "_alone"]
        if values is not baseline:
            gains[name] = difference(values, baseline, files)
    if marks is not first:
        figures["differences"] = {name: difference(marks[name], first[name], files) for name in marks}
    verdicts = {name: verdict_on(gain) for name, gain in gains.items()}
    return figures | {"gains": gains, "verdicts": verdicts, "gaps": len(files), "files": len(set(files))}


def verdict_on(gain: Estimate) -> str:
    if gain.is_sure_gain:
        return "better"
    return "worse" if gain.is_sure_loss else "no sure difference"
