"""The whole of `codetune tune`, top to bottom. Each step is one of the other stages, and is skipped once it is done."""

import logging
import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from codetune.completion.policy import Policy, policy_of
from codetune.errors import CodetuneError, NothingNewError, UsageError
from codetune.evaluate.gaps import SourceFile, cut_gaps, with_repositories
from codetune.files import ignore_in_git, locked
from codetune.models.files import find_model
from codetune.models.runs import FINAL, LOCK
from codetune.models.winner import Winner, write_winner
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.progress import OnProgress
from codetune.retrieval.checkout import list_code, read_code
from codetune.shards.manifest import MANIFEST
from codetune.sources.document import Document
from codetune.sources.patterns import pattern_for
from codetune.train import TrainSettings, train
from codetune.tune import verdict
from codetune.tune.choosing import quietly, row_length
from codetune.tune.page import write_page
from codetune.tune.planning import announce, plan_round
from codetune.tune.results import TunePlan, TuneResult
from codetune.tune.rounds import (
    ENTRIES,
    PAGE,
    Round,
    read_rounds,
    remove_folders,
    run_of,
    shards_of,
    sketches_of,
    write_rounds,
)
from codetune.tune.scoring import CHECKS, Asking, Scorer
from codetune.tune.settings import TuneSettings
from codetune.tune.splitting import apart_from

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKPOINTS = 180
_SHARE_FOR_SAVING = 0.04  # Of the time, at most.
_POINTS_OF_THE_CURVE = 50


def run(settings: TuneSettings, on_progress: OnProgress) -> TuneResult:
    out = settings.out
    documents = read_code(list_code(settings.folder, settings.exclude))
    if not documents:
        raise CodetuneError(
            f"{settings.folder} has no source code. Check the path, --exclude and any .gitignore."
        )
    _check_out(settings)
    if settings.dry_run:
        return TuneResult(plan=_next_round(settings, documents, read_rounds(out)).plan)

    first_plan = None if out.exists() else _next_round(settings, documents, [])  # A refusal leaves no folder.
    with locked(out, LOCK):
        ignore_in_git(out, ENTRIES)
        rounds = read_rounds(out)
        current = first_plan if first_plan and not rounds else _next_round(settings, documents, rounds)
        if current.result is None:
            rounds = [*(other for other in rounds if other.number != current.number), current]
            write_rounds(out, rounds)
            try:
                _preprocess(current, out, on_progress)
            except NothingNewError:  # The changed files were all taken for ones that earlier shards have.
                log.info("The shards in %s have all that there is to train on.", out)
                rounds.remove(current)
                last = next(other for other in reversed(rounds) if other.result)
                last.hashes |= current.hashes
                return _conclude(last, rounds, out)
            current.length = current.length or _length_of(current, out)
            write_rounds(out, rounds)
            _train(current, out, on_progress)
            current.result = _score(current, documents, out, on_progress)
            write_rounds(out, rounds)
        return _conclude(current, rounds, out)


def _check_out(settings: TuneSettings) -> None:
    out = settings.out
    if out.is_file():
        raise CodetuneError(f"{out} is a file. Name a new or empty folder as --out.")
    if (
        out.exists()
        and not read_rounds(out)
        and not all(ENTRIES.fullmatch(entry.name) for entry in out.iterdir())
    ):
        raise CodetuneError(f"{out} holds other files. Name a new or empty folder as --out.")
    if settings.model and Path(settings.model).expanduser().resolve().is_relative_to(out.resolve()):
        raise UsageError(f"--model lies in {out}. To update that model, leave --model out.")


def _next_round(settings: TuneSettings, documents: list[Document], rounds: list[Round]) -> Round:
    """Return the round that was cut short, or the last one if nothing has changed, or else a new one."""
    out = settings.out
    last = rounds[-1] if rounds else None
    number = last.number + 1 if last else 1
    is_same = last is not None and _difference(settings, last) is None
    if last and not is_same and not settings.overwrite:
        raise UsageError(
            f"{out} was made {_difference(settings, last)}. Pass that again, --overwrite or another --out."
        )

    starts_again = settings.overwrite
    if last and last.result is None:
        has_shards = (shards_of(out, last.number) / MANIFEST).exists()
        is_asked_again = not settings.overwrite or (
            is_same and not last.parents and last.time == settings.time
        )
        if has_shards and is_asked_again:
            log.info("Carrying on with the tuning that %s has begun, as it was planned.", out)
            return last
        starts_again = settings.overwrite or not last.parents
        if not has_shards:
            number = last.number

    earlier = None
    if not starts_again:
        finished = [other for other in rounds if other.result]
        earlier = next((other for other in reversed(finished) if other.is_kept), None)
        if earlier and not _has_news(documents, earlier, finished[-1]):
            log.info(
                "No file to train on has changed, so %s stays as it is. For a new --time or --gaps, add --overwrite.",
                out,
            )
            return finished[-1]
    plan = plan_round(settings, documents, earlier, run_of(out, number))
    announce(plan)
    hashes = frozenset(str(document.content_hash) for document in documents)
    test = sketches_of([document for document in documents if document.location in plan.held_out])
    return Round(
        number=number,
        folder=str(settings.folder.resolve()),
        exclude=settings.exclude,
        time=settings.time,
        plan=plan,
        hashes=hashes | earlier.hashes if earlier else hashes,
        test=earlier.test | test if earlier else test,
        parents=(*earlier.parents, earlier.number) if earlier else (),
    )


def _difference(settings: TuneSettings, last: Round) -> str | None:
    """Say how the folder was made, if that is not how it is asked for now."""
    if str(settings.folder.resolve()) != last.folder:
        return f"from {last.folder}"
    if settings.model and find_model(settings.model).id != last.plan.model:
        return f"with --model {last.plan.model}"
    if set(last.exclude) != set(settings.exclude):  # The model may have been trained on what is now excluded.
        flags = [f"--exclude {shlex.quote(pattern)}" for pattern in last.exclude]
        return "with " + (" ".join(flags) or "no --exclude")
    return None


def _has_news(documents: list[Document], kept: Round, last: Round) -> bool:
    held_out = kept.held_out_among(documents)
    trainable = apart_from(held_out, documents) if held_out else documents
    return bool(last.changed_among(kept.changed_among(trainable)))


def _preprocess(current: Round, out: Path, on_progress: OnProgress) -> None:
    plan = current.plan
    shards = shards_of(out, current.number)
    if (shards / MANIFEST).exists():
        return
    settings = PreprocessSettings(
        dataset=(current.folder,),
        out=shards,
        overwrite=True,
        model=plan.model,
        seq_length=row_length(plan.model),
        spy=False,
        include=tuple(map(pattern_for, (*plan.training, *plan.validation))),
        hold_out=tuple(map(pattern_for, plan.validation)),
        validation_fraction=None if plan.validation else 0,
        previous=tuple(str(shards_of(out, number)) for number in current.parents),
    )
    with quietly():
        preprocess(settings, on_progress)


def _training(current: Round, out: Path) -> TrainSettings:
    plan = current.plan
    return TrainSettings(
        shards=(str(shards_of(out, current.number)),),
        out=run_of(out, current.number),
        model=str(run_of(out, current.parents[-1])) if current.parents else plan.model,
        lora_rank=plan.lora_rank,
        quantize=plan.quantize,
        keep_checkpoints=1,
    )


def _length_of(current: Round, out: Path) -> dict[str, int]:
    """Settle the steps before training starts, so that the schedule ends properly within the time."""
    with quietly():
        usual = train(replace(_training(current, out), dry_run=True))
    steps = usual.steps
    if current.plan.tokens and usual.tokens > current.plan.tokens:
        steps = max(steps * current.plan.tokens // usual.tokens, 1)
    seconds_of_a_step = float(usual.seconds or 1) / usual.steps
    pause = max(_SECONDS_BETWEEN_CHECKPOINTS, current.plan.saving_seconds / _SHARE_FOR_SAVING)
    return {
        "max_steps": steps,
        "global_batch": usual.global_batch,
        "save_every": math.ceil(pause / seconds_of_a_step),
        "log_every": math.ceil(steps / _POINTS_OF_THE_CURVE),
    }


def _train(current: Round, out: Path, on_progress: OnProgress) -> None:
    settings = _training(current, out)
    if not (settings.out / FINAL).exists():
        length: dict[str, Any] = current.length or {}
        with quietly():
            train(replace(settings, resume=True, **length), on_progress)


def _score(current: Round, documents: list[Document], out: Path, on_progress: OnProgress) -> TuneResult:
    """Score the four cells, and in an update decide which tuned model stays."""
    plan = current.plan
    held_out = current.held_out_among(documents)
    gaps = cut_gaps(list(map(SourceFile.of, held_out)), plan.gaps, seed=0)
    if len({gap.file for gap in gaps}) < 2:
        raise CodetuneError(
            f"The files that {out} held out are gone. Bring them back, or choose another --out."
        )
    gaps = with_repositories(gaps, list(map(SourceFile.of, apart_from(held_out, documents))))
    scorer = Scorer(gaps, _policy_of(plan), out, on_progress)
    gaps = scorer.gaps

    notes = []
    base = scorer.checks_of(plan.model, "base")
    run = run_of(out, current.number)
    earlier_run = run_of(out, current.parents[-1]) if current.parents else None
    earlier = scorer.checks_of(str(earlier_run), "earlier") if earlier_run else None
    tuned = scorer.checks_of(str(run), "tuned")
    if earlier and earlier_run:
        current.is_kept = verdict.scores_as_well(tuned, earlier, gaps)
        if current.is_kept:
            notes.append(f"{run.name} scores as well as {earlier_run.name}, and takes its place.")
        else:
            notes.append(f"{run.name} scores below {earlier_run.name}, which stays and is shown as tuned.")
            tuned = earlier
            run = earlier_run

    checks = base | tuned

    def baseline_of(way: Asking) -> Asking:
        return way._replace(model=plan.model, has_retrieval=False)

    cells = {
        way: verdict.cell_of(way, way in tuned, checks[way], checks[baseline_of(way)], gaps) for way in checks
    }
    best = verdict.best_of(checks, gaps)
    baseline = baseline_of(best)
    both = best._replace(model=str(run), has_retrieval=True)
    notes.append(verdict.own_share_note(checks[both], checks[both._replace(model=plan.model)], gaps))
    if not best.sees_suffix and any(way.sees_suffix for way in checks):
        notes.append(
            "The best way leaves out the text after the cursor, and is compared with the base asked so too."
        )
    rival = both if best == baseline else best
    return TuneResult(
        plan=plan,
        cells=tuple(cells.values()),
        best=cells[best],
        gaps=len(gaps),
        files=len({gap.file for gap in gaps}),
        notes=tuple(notes),
        verdict=verdict.sentence(cells[best], cells[baseline]),
        comparisons=verdict.comparisons(scorer, {cells[way].name: way for way in (baseline, rival)}, checks),
        run=Path(run.name),
    )


def _conclude(current: Round, rounds: list[Round], out: Path) -> TuneResult:
    """Write the winner and the page, and only then remove the rounds that --overwrite has replaced."""
    stored = current.result
    assert stored and stored.best and stored.run
    best = stored.best
    policy = _policy_of(stored.plan)
    winner = Winner(
        model=stored.run.name if best.is_tuned else stored.plan.model,
        is_tuned=best.is_tuned,
        suffix=best.sees_suffix,
        repo=current.folder if best.has_retrieval else None,
        exclude=current.exclude,
        retrieval_tokens=policy.retrieval_tokens,
        prompt_tokens=policy.prompt_tokens,
        min_confidence=policy.min_confidence,
    )
    write_winner(out, winner)
    command = f"codetune serve --model {shlex.quote(str(out))}"
    result = replace(stored, run=out / stored.run, page=out / PAGE, serve_command=command)
    write_page(result, Path(current.folder).name)

    first = min([current.number, *current.parents])
    remove_folders(out, [other for other in rounds if other.number < first])
    write_rounds(out, [other for other in rounds if other.number >= first])
    (out / CHECKS).unlink(missing_ok=True)
    return result


def _policy_of(plan: TunePlan) -> Policy:
    return policy_of(retrieval_tokens=plan.retrieval_tokens)
