"""Scores models on the completion benchmark, each with retrieval and without, and compares them."""

import statistics
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein
from transformers import set_seed

from codetune.evaluate.completion import Completer, without_layout
from codetune.evaluate.gaps import Gap
from codetune.evaluate.intervals import Estimate, difference
from codetune.evaluate.settings import EvaluateSettings
from codetune.inference.devices import usual_retrieval_tokens
from codetune.inference.generator import Generator
from codetune.progress import OnProgress, Progress

Marks = dict[str, list[float]]  # For each figure, every gap's value.


@dataclass(frozen=True)
class Completions:
    with_retrieval: list[str]
    alone: list[str]
    sees_suffix: bool

    def marks(self, gaps: list[Gap]) -> Marks:
        truths = [gap.middle for gap in gaps]
        return marks_of(self.with_retrieval, truths) | marks_of(self.alone, truths, "_alone")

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
    completer = Completer(generator, settings, settings.suffix)
    set_seed(settings.seed)
    with_context = [gap for gap in gaps if gap.context]
    answers: list[str] = []
    for asked, tokens in ((gaps, 0), (with_context, settings.retrieval_tokens or usual_retrieval_tokens())):
        for answer in completer.answers(asked, tokens, settings.batch_size):
            answers.append(answer)
            total = len(gaps) + len(with_context)
            on_progress(Progress(f"Completing with {generator.files.id}", len(answers), total, "gaps"))
    alone = answers[: len(gaps)]
    later = iter(answers[len(gaps) :])
    with_retrieval = [next(later) if gap.context else answer for gap, answer in zip(gaps, alone, strict=True)]
    return Completions(with_retrieval, alone, completer.sees_suffix)


def marks_of(answers: list[str], truths: list[str], ending: str = "") -> Marks:
    pairs = [
        (without_layout(answer), without_layout(truth)) for answer, truth in zip(answers, truths, strict=True)
    ]
    return {
        f"exact_match{ending}": [float(answer == truth) for answer, truth in pairs],
        f"edit_similarity{ending}": [Levenshtein.normalized_similarity(*pair) for pair in pairs],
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
