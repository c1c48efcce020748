"""Turns the scores into cells, chooses the way to recommend, and says in words what they show."""

import math

from codetune.evaluate.figures import Typing
from codetune.evaluate.intervals import Estimate
from codetune.tune.results import Cell, Comparison, Figure
from codetune.tune.scoring import Scored

# The ways are always in this order, the cheapest first.
BASE, WITH_REPOSITORY, TUNED = range(3)

_COMPARISONS = 8
_LINES_SHOWN = 4
_GAIN_WORTH_TELLING = 0.02
_MARGIN = 1.5  # On the estimate of the lines that a clear verdict needs.


def cells_of(ways: list[Scored]) -> list[Cell]:
    return [
        Cell(
            is_tuned=number == TUNED,
            has_retrieval=number != BASE,
            sees_suffix=way.sees_suffix,
            min_confidence=way.reporting.min_confidence,
            characters_saved=way.reporting.characters_saved(),
            gain=way.reporting.gain_over(ways[BASE].reporting),
            right=way.reporting.right(),
            mean_length=way.reporting.mean_length(),
            wait=way.reporting.wait(),
            exact_match=way.reporting.exact_match(),
            bits_per_byte=way.reporting.bits_per_byte(),
        )
        for number, way in enumerate(ways)
    ]


def best_of(ways: list[Scored]) -> int:
    """Return the number of the way to recommend. A dearer way must be shown to be better than the best cheaper one.

    Its gain must be sure in the test's `reporting` part, and the smaller `choosing` part must not show a sure loss.
    """
    best = BASE
    for number in range(BASE + 1, len(ways)):
        is_better = ways[number].reporting.gain_over(ways[best].reporting).is_sure_gain
        is_contradicted = ways[number].choosing.gain_over(ways[best].choosing).is_sure_loss
        if is_better and not is_contradicted:
            best = number
    return best


def scores_as_well(new: Scored, old: Scored) -> bool:
    """Compare two tuned models. Characters saved are noisy, so there only a sure loss counts."""
    is_worse = new.choosing.gain_over(old.choosing).is_sure_loss
    return sum(new.choosing.bits) <= sum(old.choosing.bits) and not is_worse


def sentence(cell: Cell) -> str:
    """Return the sentence that recommends a cell's way of completing."""
    saved, _, _ = cell.characters_saved
    subject = "the tuned model" if cell.is_tuned else "the untuned model"
    subject += " with your repository" if cell.has_retrieval else " alone"
    words = f"Use {subject}: it saves {saved:.0%} of the characters"
    if cell.right is not None:
        words += f", {cell.right:.0%} of its suggestions are right"
    if cell.wait is not None:
        words += f", and one takes {cell.wait:.2f} s"
    return f"{words}."


def notes_on(ways: list[Scored], has_more_lines: bool = True) -> list[str]:
    """Say what each way adds to the one before it. `has_more_lines` is whether a larger test is possible."""
    subjects = {WITH_REPOSITORY: "Drawing on the repository", TUNED: "On top of that, tuning"}
    notes = []
    for number in range(1, len(ways)):
        way = ways[number]
        gain = way.reporting.gain_over(ways[number - 1].reporting)
        # Both parts of the test count here, because --gaps is advised for the whole.
        lines = len(way.choosing.gaps) + len(way.reporting.gaps)
        notes.append(f"{subjects[number]} saves {points(gain)} points{_meaning(gain, lines, has_more_lines)}")
    return notes


def _meaning(gain: Estimate, lines: int, has_more_lines: bool) -> str:
    """Return the end of a sentence on a gain: whether it is sure, or else how many lines it would take to tell."""
    if gain.is_sure_gain:
        return ", which is a sure gain."
    if gain.is_sure_loss:
        return ", which is a sure loss."
    if gain.high < _GAIN_WORTH_TELLING:
        return f", so any gain is under {100 * _GAIN_WORTH_TELLING:.0f} points."
    half_width = gain.high - gain.value
    wanted_half_width = max(abs(gain.value), _GAIN_WORTH_TELLING)
    # An interval narrows with the root of the lines.
    estimate = lines * (half_width / wanted_half_width) ** 2
    needed = 100 * math.ceil(_MARGIN * max(estimate, lines) / 100)  # In whole hundreds.
    if not has_more_lines:
        return f", which is too little to tell. That needs about {needed:,} new lines, so try after more commits."
    return f", which is too little to tell. --gaps {needed} without --time should tell, and trains nothing."


def points(figure: Figure) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * share for share in figure))


def comparisons(typings: dict[str, Typing]) -> tuple[Comparison, ...]:
    """Return sample lines on which the last way beats the one before it, then some where it loses, then ties."""
    *_, cheaper, dearer = typings.values()
    gains = [ours - theirs for ours, theirs in zip(dearer.saved, cheaper.saved, strict=True)]
    wins = _spread([number for number, gain in enumerate(gains) if gain > 0], _COMPARISONS // 2)
    losses = _spread([number for number, gain in enumerate(gains) if gain < 0], _COMPARISONS // 2)
    ties = _spread(
        [number for number, gain in enumerate(gains) if gain == 0], _COMPARISONS - len(wins + losses)
    )
    return tuple(
        Comparison(
            place=f"{dearer.gaps[number].path}:{dearer.gaps[number].line}",
            before="\n".join(dearer.gaps[number].prefix.split("\n")[-_LINES_SHOWN:]),
            typed={name: _parts(typing, number) for name, typing in typings.items()},
            outcome="win" if number in wins else "loss" if number in losses else "tie",
        )
        for number in (*wins, *losses, *ties)
    )


def _spread(numbers: list[int], count: int) -> list[int]:
    """Return up to `count` of the numbers, evenly spaced."""
    step = max(len(numbers) // max(count, 1), 1)
    return numbers[::step][:count]


def _parts(typing: Typing, number: int) -> list[tuple[str, bool]]:
    """Return a line in parts, each with whether a suggestion wrote it."""
    line = typing.gaps[number].middle
    parts = []
    done = 0
    for offer in typing.offers[number]:
        if offer.is_right:
            parts += [(line[done : offer.cursor], False), (offer.text, True)]
            done = offer.cursor + len(offer.text)
    parts.append((line[done:], False))
    return [(text, is_suggested) for text, is_suggested in parts if text]
