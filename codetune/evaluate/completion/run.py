"""One model's answers to the gaps, with and without the other files."""

from dataclasses import replace
from typing import Any

from transformers import set_seed

from codetune.evaluate.completion.asking import Completer
from codetune.evaluate.completion.gaps import Gap
from codetune.evaluate.completion.scoring import Marks, marks_of
from codetune.evaluate.settings import EvaluateSettings
from codetune.inference.generator import Generator
from codetune.progress import OnProgress, Progress


def complete(
    generator: Generator, gaps: list[Gap], settings: EvaluateSettings, on_progress: OnProgress
) -> tuple[Marks, list[dict[str, Any]], bool]:
    """The marks, a record of each gap, and whether the model saw the suffix."""
    completer = Completer(generator, settings, settings.suffix)
    set_seed(settings.seed)
    asked, answers = [*gaps, *(replace(gap, context=[]) for gap in gaps if gap.context)], list[str]()
    for answer in completer.answers(asked, settings.batch_size):
        answers.append(answer)
        on_progress(Progress(f"Completing with {generator.files.id}", len(answers), len(asked), "gaps"))
    later, truths = iter(answers[len(gaps) :]), [gap.middle for gap in gaps]
    alone = [next(later) if gap.context else answer for gap, answer in zip(gaps, answers, strict=False)]
    records = [
        {"path": gap.path, "line": gap.prefix.count("\n") + 1, "kind": gap.kind, "truth": gap.middle}
        | {"completion": answer, "completion_alone": own}
        for gap, answer, own in zip(gaps, answers, alone, strict=False)
    ]
    return (
        marks_of(answers[: len(gaps)], truths) | marks_of(alone, truths, "_alone"),
        records,
        completer.sees_suffix,
    )
