"""The verdict claims no more than its intervals."""

import pytest

from codetune.evaluate.figures import Typing
from codetune.evaluate.gaps import Gap
from codetune.evaluate.typist import Offer, TypedGap
from codetune.tune import verdict
from codetune.tune.scoring import Scored

GAPS = [Gap(None, f"{number % 20}.py", "", "x" * 20, "", "", []) for number in range(400)]


def typing(taken):
    """Half of the line is suggested in so many gaps."""
    offers = [[Offer(0, "x" * 11, True)] * (number < taken) for number in range(len(GAPS))]
    return Typing(GAPS, [TypedGap({0.5: shown}, False, 1.0, []) for shown in offers], 0.5)


def ways_of(choosing, reporting):
    return [
        Scored(typing(first), typing(second), False)
        for first, second in zip(choosing, reporting, strict=True)
    ]


@pytest.mark.parametrize(
    ("choosing", "reporting", "best"),
    [
        ((100, 200, 300), (100, 200, 300), verdict.TUNED),
        ((100, 200, 300), (100, 200, 203), verdict.WITH_REPOSITORY),
        ((100, 200, 100), (100, 200, 300), verdict.WITH_REPOSITORY),
        ((100, 200, 197), (100, 200, 300), verdict.TUNED),
        ((100, 200, 300), (100, 102, 104), verdict.BASE),
    ],
)
def test_a_dearer_way_needs_a_sure_gain_that_the_other_part_does_not_contradict(choosing, reporting, best):
    assert verdict.best_of(ways_of(choosing, reporting)) == best


@pytest.mark.parametrize(
    ("taken", "words"),
    [(300, "sure gain"), (100, "sure loss"), (200, "under 2 points"), (203, "under 2 points")],
)
def test_a_note_says_what_the_interval_allows(taken, words):
    assert words in verdict.notes_on(ways_of((100, 200, taken), (100, 200, taken)))[1]


def test_a_small_test_tells_too_little_and_names_a_larger_one():
    ways = [way._replace(reporting=way.reporting.first(40)) for way in ways_of((0, 9), (20, 22))]
    assert "too little to tell. --gaps" in verdict.notes_on(ways)[0]
