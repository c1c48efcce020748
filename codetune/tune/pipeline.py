"""The whole of `codetune tune`, top to bottom. Each step is skipped once it is done."""

import hashlib
import logging
import shlex
from dataclasses import replace
from pathlib import Path

from codetune.completion.policy import policy_of
from codetune.errors import CodetuneError, UsageError
from codetune.files import ignore_in_git, locked
from codetune.models.files import find_model
from codetune.models.runs import LOCK
from codetune.models.trained_on import count_trained_on, names_of
from codetune.models.winner import Winner, write_winner
from codetune.progress import OnProgress
from codetune.retrieval.checkout import list_code, path_in_repository, read_code
from codetune.shards.manifest import MANIFEST
from codetune.sources.document import Document
from codetune.train import TrainSettings
from codetune.train.arguments import check_trackers
from codetune.tune.choosing import choose_model
from codetune.tune.clock import Clock
from codetune.tune.page import write_page
from codetune.tune.planning import announce, plan_round
from codetune.tune.playing import play
from codetune.tune.results import TuneResult
from codetune.tune.rounds import (
    ENTRIES,
    PAGE,
    Round,
    read_rounds,
    remove_folders,
    run_of,
    shards_of,
    trained_texts,
    write_rounds,
)
from codetune.tune.scoring import CHECKS
from codetune.tune.settings import FEWEST_GAPS, USUAL_GAPS, TuneSettings
from codetune.tune.splitting import FEWEST_FILES, Replay, split
from codetune.tune.training import length_of, make_shards

log = logging.getLogger(__name__)


def run(settings: TuneSettings, clock: Clock, on_progress: OnProgress) -> TuneResult:
    out = settings.out
    documents = read_code(list_code(settings.folder, settings.exclude))
    if not documents:
        raise CodetuneError(
            f"{settings.folder} has no source code. Check the path, --exclude and any .gitignore."
        )
    _check_out(settings)
    check_trackers(TrainSettings(shards=(str(out),), report_to=settings.report_to).trackers)
    rounds = read_rounds(out)
    current, test = _next_round(settings, documents, rounds)
    if settings.dry_run:
        return TuneResult(plan=current.plan)

    with locked(out, LOCK):
        if read_rounds(out) != rounds:
            raise CodetuneError(f"Another `codetune tune` has just changed {out}. Run the command again.")
        ignore_in_git(out, ENTRIES)
        if test:  # Without one, the round is done already.
            rounds = [*(other for other in rounds if other.number != current.number), current]
            write_rounds(out, rounds)
            if current.plan.training and not current.length:
                make_shards(current, test.older, out, on_progress)
                current.length = length_of(current, out)
                write_rounds(out, rounds)
            current.result = play(current, test, _hash_of(documents), settings, clock, on_progress)
            current.is_done = True
            write_rounds(out, rounds)
        return _conclude(current, rounds, out)


def _check_out(settings: TuneSettings) -> None:
    """Refuse an --out that is a file, holds other files than tuning's, or holds the --model."""
    out = settings.out
    if out.is_file():
        raise CodetuneError(f"{out} is a file. Name a new or empty folder as --out.")
    is_without_rounds = out.exists() and not read_rounds(out)
    if is_without_rounds and not all(ENTRIES.fullmatch(entry.name) for entry in out.iterdir()):
        raise CodetuneError(f"{out} holds other files. Name a new or empty folder as --out.")
    if settings.model and Path(settings.model).expanduser().resolve().is_relative_to(out.resolve()):
        raise UsageError(f"--model lies in {out}. To update that model, leave --model out.")


def _next_round(
    settings: TuneSettings, documents: list[Document], rounds: list[Round]
) -> tuple[Round, Replay | None]:
    """Return the round to play and its test, or the last round and None if there is nothing new to do."""
    out = settings.out
    if not rounds or settings.overwrite:
        return _new_round(settings, documents, rounds, last=None)
    last = rounds[-1]
    if difference := _difference(settings, last):
        raise UsageError(f"{out} was made {difference}. Pass that again, --overwrite or another --out.")
    if not last.is_done and _can_carry_on(last, documents, out):
        log.info("Carrying on with the tuning that %s has begun, as it was planned.", out)
        trained = (*last.parents, last.number)
        return last, _test_of(settings, documents, trained_texts(out, trained), last.plan.since)

    if last.code != _hash_of(documents):
        return _new_round(settings, documents, rounds, last)
    if _only_scores_again(settings, last):
        return _new_round(settings, documents, rounds, last, may_train=False)
    if not last.is_done or last.gaps != settings.gaps or _can_train_more(settings, last):
        return _new_round(settings, documents, rounds, last)
    log.info("No code has changed, so %s stays as it is. For a larger test, pass --gaps.", out)
    return last, None


def _only_scores_again(settings: TuneSettings, last: Round) -> bool:
    """Tell whether only --gaps has changed, either now or for a last round that was cut short."""
    has_no_new_time = settings.time in (None, last.time)
    asks_for_other_test = last.gaps != settings.gaps if last.is_done else not last.may_train
    return asks_for_other_test and has_no_new_time


def _can_train_more(settings: TuneSettings, last: Round) -> bool:
    has_files_waiting = last.plan.left_out > 0 and last.is_kept
    # If the last round had too little time to train, the same --time would again train nothing.
    return has_files_waiting and (bool(last.plan.training) or last.time != settings.time)


def _can_carry_on(last: Round, documents: list[Document], out: Path) -> bool:
    """A round goes on if it has its shards, unless they hold a file that has been deleted since."""
    has_shards = last.length and (shards_of(out, last.number) / MANIFEST).exists()
    paths = {name for document in documents for name in (document.location, path_in_repository(document))}
    return bool(has_shards) and paths.issuperset(last.plan.training)


def _new_round(
    settings: TuneSettings,
    documents: list[Document],
    rounds: list[Round],
    last: Round | None,
    may_train: bool = True,
) -> tuple[Round, Replay]:
    """Split the code, choose the model and plan a round that goes on from `last`, or else from the base model.

    `rounds` are all the stored ones. Without `may_train`, the round only scores.
    """
    number = rounds[-1].number + 1 if rounds else 1
    if rounds and not rounds[-1].plan.training:  # That round has no folders, so its number is free.
        number = rounds[-1].number
    parents = last.lineage if last else ()
    plans = {other.number: other.plan for other in rounds}
    earlier = plans.get(parents[-1]) if parents else None  # The plan of the round that trained last.
    trained = trained_texts(settings.out, parents)
    test = _test_of(settings, documents, trained, earlier.since if earlier else None)
    asked = last.plan.model if last else settings.model
    choice = choose_model(asked, earlier, documents, run_of(settings.out, number), settings.seconds)
    _refuse_if_trained_on_test(choice.model, documents, test)
    known = set(trained)
    untrained = [document for document in test.older if document.text not in known]
    plan = plan_round(settings, choice, test, untrained if may_train else [], is_update=bool(parents))
    if not may_train:
        plan.choices["training"] = "Only --gaps has changed, so this round only scores."
        plan = replace(plan, left_out=len(untrained))
    announce(plan)
    current = Round(
        number=number,
        folder=str(settings.folder.resolve()),
        exclude=settings.exclude,
        time=settings.time,
        gaps=settings.gaps,
        code=_hash_of(documents),
        plan=plan,
        parents=parents,
        may_train=may_train,
    )
    return current, test


def _test_of(
    settings: TuneSettings, documents: list[Document], trained: list[str], oldest: str | None
) -> Replay:
    """Return a test of lines in no `trained` text, going back at most to the commit `oldest`. Refuse a small one."""
    test = split(settings.folder, documents, trained, settings.gaps or USUAL_GAPS, oldest)
    if len(test.gaps) >= FEWEST_GAPS and len(test.paths) >= FEWEST_FILES:
        return test
    if trained:
        raise CodetuneError(
            f"Too little in {settings.folder} is new for a fair test: {len(test.gaps)} lines in {len(test.paths)} "
            f"files were never trained on. {settings.out} stays as it is. Try again after more commits, or --overwrite."
        )
    raise CodetuneError(
        f"{settings.folder} has too little code to score a model: a fifth of it must make {FEWEST_FILES} files of some "
        f"length. Name a larger folder, or try `codetune serve --model MODEL --repo {settings.folder}`."
    )


def _refuse_if_trained_on_test(model: str, documents: list[Document], test: Replay) -> None:
    """Refuse a model that was trained on files of the test.

    Files match by content or by `repo/path`. If the test is of newly added lines, only content counts, since an
    older version of a file lacks those lines.
    """
    names = [
        names_of(document.content_hash, None if test.since else document.repo, document.path)
        for document in documents
        if path_in_repository(document) in test.paths
    ]
    if count := count_trained_on(find_model(model).folder, names):
        raise CodetuneError(
            f"{model} was trained on {count} of the {len(names)} files of the test, so no verdict would be fair. "
            "Pass its base as --model. To update a tuned model, repeat the command that made it."
        )


def _difference(settings: TuneSettings, last: Round) -> str | None:
    """Name an option of the last round that differs now, as in "with --model X". Return None if none does."""
    if str(settings.folder.resolve()) != last.folder:
        return f"from {last.folder}"
    if settings.model and find_model(settings.model).id != last.plan.model:
        return f"with --model {last.plan.model}"
    if set(last.exclude) != set(settings.exclude):  # The model may have been trained on what is now excluded.
        flags = [f"--exclude {shlex.quote(pattern)}" for pattern in last.exclude]
        return "with " + (" ".join(flags) or "no --exclude")
    return None


def _hash_of(documents: list[Document]) -> str:
    names = sorted((document.location, document.content_hash) for document in documents)
    return hashlib.sha256(repr(names).encode()).hexdigest()


def _conclude(current: Round, rounds: list[Round], out: Path) -> TuneResult:
    """Write the winner and the page, and only then remove the rounds that nothing needs any more."""
    stored = current.result
    assert stored and stored.best
    best = stored.best
    policy = policy_of()
    winner = Winner(
        model=str(stored.run) if best.is_tuned else stored.plan.model,
        is_tuned=best.is_tuned,
        repo=current.folder if best.has_retrieval else None,
        exclude=current.exclude,
        suffix=best.sees_suffix,
        retrieval_tokens=policy.retrieval_tokens,
        prompt_tokens=policy.prompt_tokens,
        min_confidence=best.min_confidence,
    )
    write_winner(out, winner)
    command = f"codetune serve --model {shlex.quote(str(out))}"
    result = replace(stored, run=stored.run and out / stored.run, page=out / PAGE, serve_command=command)
    write_page(result, Path(current.folder).name)

    needed = {current.number, *current.parents}
    remove_folders(out, [other for other in rounds if other.number not in needed])
    write_rounds(out, [other for other in rounds if other.number in needed])
    (out / CHECKS).unlink(missing_ok=True)
    return result
