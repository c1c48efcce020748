"""Turns the checks into cells, chooses the best, and says in words what it shows."""

from typing import Literal

from codetune.evaluate import intervals
from codetune.evaluate.completion import Check
from codetune.evaluate.gaps import Gap
from codetune.evaluate.intervals import Estimate
from codetune.tune.results import Cell, Comparison, Figure
from codetune.tune.scoring import Asking, Scorer

_COMPARISONS = 6
_LINES_SHOWN = 5


def cell_of(
    asking: Asking, is_tuned: bool, checks: list[Check], baseline: list[Check], gaps: list[Gap]
) -> Cell:
    files = [gap.file for gap in gaps]
    sizes = [len(gap.middle.encode()) for gap in gaps]
    gain, saved = gains(checks, baseline, gaps)
    bits = intervals.ratio([check.bits for check in checks], sizes, files)
    return Cell(
        is_tuned=is_tuned,
        has_retrieval=asking.has_retrieval,
        sees_suffix=asking.sees_suffix,
        exact_match=intervals.share([check.is_exact for check in checks], files),
        bits_per_byte=bits._replace(low=max(bits.low, 0.0)),
        exact_match_gain=gain,
        bits_saved=saved,
    )


def gains(checks: list[Check], others: list[Check], gaps: list[Gap]) -> tuple[Estimate, Estimate]:
    """Return the gain in exact match over other checks of the same gaps, and the share of their bits that is saved."""
    files = [gap.file for gap in gaps]
    gain = intervals.difference(
        [check.is_exact for check in checks], [other.is_exact for other in others], files
    )
    saved = [other.bits - check.bits for check, other in zip(checks, others, strict=True)]
    return gain, intervals.ratio(saved, [other.bits for other in others], files)


def best_of(checks: dict[Asking, list[Check]], gaps: list[Gap]) -> Asking:
    """Return the way that needs the fewest bits, among those that may fill as many gaps exactly as any.

    A lead of a few exact matches is chance, but a way that fills fewer than the first one never wins.
    """
    exact = {way: sum(check.is_exact for check in checks[way]) for way in checks}
    first = next(iter(checks))
    leader = max(exact, key=exact.__getitem__)
    contenders = [
        way
        for way in checks
        if exact[way] >= exact[first] and not gains(checks[way], checks[leader], gaps)[0].is_sure_loss
    ]
    return min(contenders, key=lambda way: sum(check.bits for check in checks[way]))


def scores_as_well(new: dict[Asking, list[Check]], old: dict[Asking, list[Check]], gaps: list[Gap]) -> bool:
    """Compare two models, asked in the old one's best way. Exact match is noisy, so only a sure loss counts there."""
    way = best_of(old, gaps)
    same_way = next(asking for asking in new if asking._replace(model=way.model) == way)
    gain, saved = gains(new[same_way], old[way], gaps)
    return saved.value >= 0 and not gain.is_sure_loss


def sentence(best: Cell, baseline: Cell) -> str:
    before = f"{baseline.exact_match[0]:.1%}"
    if best is baseline:
        return f"Neither tuning nor retrieval beat the base model, which fills {before} of the gaps exactly."
    subject = "The tuned model" if best.is_tuned else "The untuned model"
    if best.has_retrieval:
        subject += " with retrieval"
    figures = (
        f"it fills {best.exact_match[0]:.1%} of the gaps exactly, against {before} for the base model alone"
    )
    if Estimate(*best.exact_match_gain).is_sure_gain:
        return f"{subject} is better on your code: {figures}."
    if Estimate(*best.bits_saved).is_sure_gain:
        bits = f"in {best.bits_saved[0]:.1%} fewer bits"
        return f"{subject} predicts your code better, {bits}, but its gain in exact completions is not sure: {figures}."
    return f"{subject} scored best, but its gain is not sure: {figures}."


def own_share_note(both: list[Check], retrieval_alone: list[Check], gaps: list[Gap]) -> str:
    """Say what tuning adds, since a gain of the two together may all be retrieval's."""
    gain, saved = gains(both, retrieval_alone, gaps)
    return f"Over retrieval alone, tuning gains {points(gain)} points and saves {points(saved)} percent of the bits."


def points(figure: Figure) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * share for share in figure))


def comparisons(
    scorer: Scorer, ways: dict[str, Asking], checks: dict[Asking, list[Check]]
) -> tuple[Comparison, ...]:
    """Let the baseline and one other way write out some gaps: as many losses as wins, where there are so many."""
    baseline, other = ways.values()
    outcomes = list(map(_outcome, checks[other], checks[baseline]))
    chosen: list[int] = []
    for wanted in ("win", "loss", "both wrong", "both right"):
        numbers = [number for number, outcome in enumerate(outcomes) if outcome == wanted]
        count = min(_COMPARISONS // 2, _COMPARISONS - len(chosen))
        chosen += numbers[:: max(len(numbers) // max(count, 1), 1)][:count]
    gaps = [scorer.gaps[number] for number in chosen]
    # The last way's model is still loaded, so it goes first.
    answers = {name: scorer.answers(asking, gaps) for name, asking in reversed(ways.items())}
    return tuple(
        Comparison(
            place=f"{gap.path}:{gap.line}",
            before="\n".join(gap.prefix.split("\n")[-_LINES_SHOWN:]),
            truth=gap.middle,
            answers={name: answers[name][row] for name in ways},
            outcome=outcomes[number],
        )
        for row, (number, gap) in enumerate(zip(chosen, gaps, strict=True))
    )


def _outcome(check: Check, baseline: Check) -> Literal["win", "loss", "both right", "both wrong"]:
    if check.is_exact == baseline.is_exact:
        return "both right" if check.is_exact else "both wrong"
    return "win" if check.is_exact else "loss"
