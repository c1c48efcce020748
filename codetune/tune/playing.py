"""Plays a round by the clock: scores the untuned ways, trains, scores the tuned model, and judges."""

import gc
import logging
import math
import shlex
from pathlib import Path

import torch

from codetune.evaluate.figures import Typing
from codetune.inference.devices import needs_four_bits
from codetune.inference.generator import Generator
from codetune.models.files import find_model
from codetune.progress import OnProgress
from codetune.tune import verdict
from codetune.tune.clock import Clock
from codetune.tune.planning import SHARE_FOR_THE_BASE
from codetune.tune.results import TuneResult
from codetune.tune.rounds import Round, run_of
from codetune.tune.scoring import Scored, Scorer, on_the_same_lines
from codetune.tune.settings import USUAL_GAPS, TuneSettings
from codetune.tune.splitting import Replay
from codetune.tune.training import train_round

log = logging.getLogger(__name__)

# The time to score a tuned model, over that for the base model, which types each line in two ways.
_TUNED_AGAINST_BASE = 0.8
_SECONDS_TO_CONCLUDE = 5
_SECONDS_TO_A_FIRST_RESULT = 60


def play(
    current: Round, test: Replay, code: str, settings: TuneSettings, clock: Clock, on_progress: OnProgress
) -> TuneResult:
    """Score the base model and any earlier tuned one, then train and score a new one if the plan says so.

    `code` is a hash of the source. This also sets `current.is_kept`, which says whether the new model takes over.
    """
    plan = current.plan
    out = settings.out
    scorer = Scorer(test.gaps, code, out, clock, on_progress)
    in_four_bits = needs_four_bits(find_model(plan.model), trust_remote_code=False)
    end = clock.allowed - _SECONDS_TO_CONCLUDE

    def load(model: str | Path) -> Generator:
        generator = Generator(find_model(str(model)), trust_remote_code=False)
        generator.in_four_bits = in_four_bits  # Models that are compared run alike.
        return generator

    base = load(plan.model)
    if plan.download != 0:  # Weights may have to be downloaded, which --time does not cover.
        started = clock.used
        base.warm_up()
        clock.set_back(clock.used - started)
    until = _deadline_for_the_base(current, clock, end)
    tell = _FirstResult(current, clock).tell
    ways = scorer.score(base, "base", retrievals=[False, True], until=until, on_file=tell)
    seconds_for_tuned = _TUNED_AGAINST_BASE * scorer.seconds
    del base

    # The run that is shown as tuned: the earlier one, until a new one replaces it.
    run = run_of(out, current.parents[-1]) if current.parents else None
    if run:
        ways += scorer.score(load(run), "earlier" if plan.training else "tuned", retrievals=[True], until=end)
    notes = []
    if plan.training:
        _tell_untuned(ways[verdict.BASE].reporting, ways[verdict.WITH_REPOSITORY].reporting, current)
        gc.collect()  # Training needs the memory of the models that were scored.
        torch.cuda.empty_cache()
        seconds = end - clock.used - plan.finishing_seconds - seconds_for_tuned
        train_round(current, out, seconds, settings.report_to, on_progress)
        new_run = run_of(out, current.number)
        (tuned,) = scorer.score(load(new_run), "tuned", retrievals=[True], until=end)
        current.is_kept = run is None or verdict.scores_as_well(tuned, ways[verdict.TUNED])
        if run:
            notes.append(_update_note(new_run, run, current.is_kept))
        if current.is_kept:
            ways = [*ways[: verdict.TUNED], tuned]
            run = new_run
    elif plan.left_out:  # Say why files were left untrained.
        notes.append(plan.choices["training"])
    return _result(current, on_the_same_lines(ways), notes, run)


def _update_note(new_run: Path, old_run: Path, is_kept: bool) -> str:
    if is_kept:
        return f"{new_run.name} scores as well as {old_run.name}, and takes its place."
    return f"{new_run.name} scores below {old_run.name}, which stays and is shown as tuned."


def _deadline_for_the_base(current: Round, clock: Clock, end: float) -> float:
    """Return when scoring the base model must stop, to leave time for training or for an earlier tuned model."""
    if current.plan.training:
        return SHARE_FOR_THE_BASE * clock.allowed
    now = clock.used
    tuned_share = _TUNED_AGAINST_BASE if current.parents else 0
    return now + (end - now) / (1 + tuned_share)


def _result(current: Round, ways: list[Scored], notes: list[str], run: Path | None) -> TuneResult:
    """Sum up the scores. `run` is the tuned model's folder, if one was scored."""
    cells = verdict.cells_of(ways)
    best = cells[verdict.best_of(ways)]
    gaps = ways[verdict.BASE].reporting.gaps
    typings = {cell.name: way.reporting for cell, way in zip(cells, ways, strict=True)}
    # A larger test is possible if the checkout had all the lines that were asked for, or time cut the test short.
    asked_gaps = current.gaps or USUAL_GAPS
    has_more_lines = current.plan.gaps == asked_gaps or len(gaps) < current.plan.gaps / 2
    return TuneResult(
        plan=current.plan,
        cells=tuple(cells),
        best=best,
        gaps=len(gaps),
        files=len({gap.file for gap in gaps}),
        gaps_for_choosing=len(ways[verdict.BASE].choosing.gaps),
        notes=(*verdict.notes_on(ways, has_more_lines), *notes),
        verdict=verdict.sentence(best),
        comparisons=verdict.comparisons(typings),
        run=Path(run.name) if run else None,
    )


class _FirstResult:
    """Tells once how the untuned model does, so that the user has something to use while the rest goes on."""

    def __init__(self, current: Round, clock: Clock) -> None:
        self._current = current
        self._clock = clock
        self._due: float = _SECONDS_TO_A_FIRST_RESULT

    def tell(self, typings: list[Typing]) -> None:
        if self._clock.used >= self._due:
            self._due = math.inf
            _tell_untuned(typings[verdict.BASE], typings[verdict.WITH_REPOSITORY], self._current)


def _tell_untuned(alone: Typing, with_repository: Typing, current: Round) -> None:
    command = ["codetune", "serve", "--model", current.plan.model, "--repo", current.folder]
    for pattern in current.exclude:
        command += ["--exclude", pattern]
    log.info(
        f"In {len(alone.gaps):,} lines so far, the untuned model saves {alone.characters_saved().value:.0%} of the "
        f"characters alone, and {with_repository.characters_saved().value:.0%} with the repository. "
        f"You can use that now: {shlex.join(command)}"
    )
