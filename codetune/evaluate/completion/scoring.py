"""Exact match and edit similarity, without white space, and the paired difference between two models."""

import math
import statistics

Marks = dict[str, list[float]]  # For each figure, every gap's value.


def without_layout(text: str) -> str:
    return "".join(text.split())


def marks_of(answers: list[str], truths: list[str], suffix: str = "") -> Marks:
    pairs = [
        (without_layout(answer), without_layout(truth)) for answer, truth in zip(answers, truths, strict=True)
    ]
    return {
        f"exact_match{suffix}": [float(answer == truth) for answer, truth in pairs],
        f"edit_similarity{suffix}": [1 - _distance(*pair) / max(*map(len, pair), 1) for pair in pairs],
    }


def paired_difference(own: list[float], first: list[float]) -> tuple[float, float, float]:
    """The mean, and its 95% interval by the normal approximation, as if the gaps were independent."""
    differences = [one - other for one, other in zip(own, first, strict=True)]
    mean = statistics.fmean(differences)
    margin = 1.96 * statistics.stdev(differences) / math.sqrt(len(own)) if len(own) > 1 else 1.0
    return mean, mean - margin, mean + margin


def _distance(one: str, other: str) -> int:
    """Levenshtein's."""
    row = list(range(len(other) + 1))
    for number, character in enumerate(one, 1):
        diagonal, row[0] = row[0], number
        for column, wanted in enumerate(other, 1):
            diagonal, row[column] = (
                row[column],
                min(row[column] + 1, row[column - 1] + 1, diagonal + (character != wanted)),
            )
    return row[-1]
