"""The scorer keeps to a clock that moves by a second for each line."""

from pathlib import Path
from types import SimpleNamespace

from codetune.evaluate.gaps import Gap
from codetune.evaluate.typist import TypedGap, Typist
from codetune.inference.generator import Generator
from codetune.models.files import find_model
from codetune.progress import ignore_progress
from codetune.tune.scoring import Scorer

GAPS = [Gap(None, f"{number // 10}.py", "\n" * number, "x = 1", "", []) for number in range(1000)]


def test_both_parts_of_the_test_end_in_time_and_a_rerun_knows_their_cost(model, monkeypatch):
    clock = SimpleNamespace(used=0, allowed=200)

    def type_gaps(typist, gaps, ways):
        clock.used += len(gaps)
        return [
            [TypedGap({least: [] for least in way.confidences}, False, 1.0) for _ in gaps] for way in ways
        ]

    monkeypatch.setattr(Typist, "type_gaps", type_gaps)
    monkeypatch.setattr(Typist, "waits_in", lambda *_: [])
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
