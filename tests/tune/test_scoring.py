"""The scorer keeps to a clock that moves by a second for each line."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from codetune.evaluate.gaps import Gap
from codetune.evaluate.typist import TypedGap, Typist
from codetune.inference.generator import Generator
from codetune.models.files import find_model
from codetune.progress import ignore_progress
from codetune.tune.scoring import Scorer

GAPS = [Gap(None, f"{number // 10}.py", "\n" * number, "x = 1", "", []) for number in range(1000)]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(used=0, allowed=200)

    def type_gaps(typist, gaps, ways):
        clock.used += len(gaps)
        return [
            [TypedGap({least: [] for least in way.confidences}, False, 1.0) for _ in gaps] for way in ways
        ]

    monkeypatch.setattr(Typist, "type_gaps", type_gaps)
    monkeypatch.setattr(Typist, "waits_in", lambda *_: [])
    return clock


def test_both_parts_of_the_test_end_in_time_and_a_rerun_knows_their_cost(model, clock):
    generator = Generator(find_model(str(model)), False)
    (first,) = Scorer(GAPS, "", Path(), clock, ignore_progress).score(generator, "base", [False], until=200)
    assert (len(first.choosing.gaps), len(first.reporting.gaps), clock.used) == (50, 150, 200)
    clock.used = 0
    rerun = Scorer(GAPS, "", Path(), clock, ignore_progress)
    (second,) = rerun.score(generator, "base", [False], until=0)
    assert (second.choosing, clock.used, rerun.seconds) == (
        first.choosing,
        10,
        210,
    )  # It tries one more file.


@pytest.mark.parametrize(("until", "lines_of_the_last_file"), [(520, 5), (5000, 10)])
def test_a_long_file_is_read_again_only_with_time_in_hand(
    model, clock, monkeypatch, until, lines_of_the_last_file
):
    monkeypatch.setattr(Typist, "most_with_one_start", lambda typist, gaps: gaps[:5])
    generator = Generator(find_model(str(model)), False)
    (scored,) = Scorer(GAPS, "", Path(), clock, ignore_progress).score(generator, "base", [False], until)
    assert [gap.path for gap in scored.reporting.gaps].count("99.py") == lines_of_the_last_file
    assert clock.used <= until


def test_a_few_long_files_do_not_take_most_lines_for_choosing(model, clock):
    gaps = [replace(gap, path=f"long{gap.line // 100}.py") for gap in GAPS[:500]] + GAPS[500:]
    generator = Generator(find_model(str(model)), False)
    (scored,) = Scorer(gaps, "", Path(), clock, ignore_progress).score(generator, "base", [False], 5000)
    assert 100 < len(scored.choosing.gaps) <= 200
