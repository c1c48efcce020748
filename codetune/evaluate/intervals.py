"""95% intervals for figures over gaps. Gaps of one file go together, so it is the files that are resampled."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from codetune.arrays import Array

_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_sure_gain(self) -> bool:
        return self.low > 0

    @property
    def is_sure_loss(self) -> bool:
        return self.high < 0


def ratio(values: Sequence[float], sizes: Sequence[float], files: Sequence[Hashable]) -> Estimate:
    """Return the sum of the values over the sum of the sizes. Each argument has one entry for each gap.

    One file says nothing about other files, so its interval is unbounded.
    """
    numerators = np.asarray(values, float)
    denominators = np.asarray(sizes, float)
    value = float(numerators.sum() / denominators.sum())
    numbers = {file: number for number, file in enumerate(dict.fromkeys(files))}
    if len(numbers) < 2:
        return Estimate(value, -math.inf, math.inf)
    file_numbers = [numbers[file] for file in files]
    over_files = _standard_error(
        np.bincount(file_numbers, numerators), np.bincount(file_numbers, denominators)
    )
    # A few files may agree by chance, which must not make the interval narrower than for independent gaps.
    over_gaps = _standard_error(numerators, denominators)
    margin = _students_t(len(numbers) - 1) * max(over_files, over_gaps)
    return Estimate(value, value - margin, value + margin)


def share_of_sizes(values: Sequence[float], sizes: Sequence[float], files: Sequence[Hashable]) -> Estimate:
    """Return `ratio` for values that each lie between -size and +size, so the interval stays within -1 and 1."""
    value, _, high = ratio(values, sizes, files)
    # What never happened in n trials may still happen three times in n (the rule of three).
    margin = max(high - value, 3 / len(values))
    return Estimate(value, max(value - margin, -1.0), min(value + margin, 1.0))


def share(marks: Sequence[float], files: Sequence[Hashable]) -> Estimate:
    """Return the mean of marks between 0 and 1."""
    mean = share_of_sizes(marks, [1] * len(marks), files)
    return mean._replace(low=max(mean.low, 0.0))


def difference(marks: Sequence[float], others: Sequence[float], files: Sequence[Hashable]) -> Estimate:
    """Return how far marks between 0 and 1 lie above other marks for the same gaps."""
    differences = [mark - other for mark, other in zip(marks, others, strict=True)]
    return share_of_sizes(differences, [1] * len(marks), files)


def _standard_error(numerators: Array, denominators: Array) -> float:
    """Return the bootstrap's standard error of a ratio, without the bias that a small sample gives it."""
    count = len(numerators)
    chance = np.random.default_rng(0)
    ratios = []
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        drawn = chance.integers(count, size=(_RESAMPLES_AT_ONCE, count))
        ratios.append(numerators[drawn].sum(axis=1) / denominators[drawn].sum(axis=1))
    return float(np.std(ratios)) * math.sqrt(count / (count - 1))


def _students_t(freedom: int) -> float:
    """Approximate the 97.5% quantile of Student's t by its degrees of freedom, from above and within 6%."""
    return 1.96 + 2.38 / freedom + 2.8 / freedom**2 + 5.6 / freedom**3
