"""The intervals must hold the truth 95 times in 100, also when the gaps of a file go together."""

import numpy as np
import pytest

from codetune.evaluate import intervals


@pytest.mark.parametrize("file_count", [3, 10])
def test_an_interval_holds_the_true_share(file_count, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 100)
    chance = np.random.default_rng(0)
    files = np.repeat(np.arange(file_count), 30)
    estimates = []
    for _ in range(200):
        rates = chance.uniform(0.1, 0.7, file_count)
        estimates.append(intervals.share(chance.random(len(files)) < rates[files], files.tolist()))
    assert 0.91 <= np.mean([low <= 0.4 <= high for _, low, high in estimates]) <= 0.995


def test_twelve_gaps_that_agree_leave_room_for_a_difference():
    assert intervals.difference([0] * 12, [0] * 12, list(range(12))) == (0, -0.25, 0.25)


def test_one_file_is_never_sure():
    assert intervals.difference([1] * 50, [0] * 50, ["a.py"] * 50) == (1, -1, 1)
