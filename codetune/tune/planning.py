"""Plans a round: the model, the test, and how much training and scoring fit in the time."""

import functools
import logging
import math
import statistics
from collections.abc import Iterable
from pathlib import Path

from codetune.completion.policy import policy_of
from codetune.errors import CodetuneError, UsageError
from codetune.evaluate.completion import LINES_BELOW
from codetune.evaluate.gaps import GAPS, SourceFile, cut_gaps
from codetune.models.files import find_model
from codetune.models.trained_on import count_trained_on, names_of
from codetune.options import choice_line
from codetune.sources.checkouts import history_of
from codetune.sources.document import Document
from codetune.train.resolve import usual_epochs
from codetune.tune.choosing import ModelChoice, choose_model, download_size, row_length
from codetune.tune.results import TunePlan
from codetune.tune.rounds import Round
from codetune.tune.settings import FEWEST_GAPS, TuneSettings
from codetune.tune.splitting import apart_from, hold_out
from codetune.units import count_text, counted, duration_text, size_text

log = logging.getLogger(__name__)

# These are checked against `make demo` on a CPU; see docs/benchmarks.md.
_STARTING = 40  # Seconds.
_WRITES_AND_READS = 4  # Of as much as a checkpoint: the last one, the export, and loading the models.
_SECONDS_OF_A_GAP = 0.2  # Beside the arithmetic of its prompt.
_TOKENS_OF_A_LINE = 10

_SHARE_FOR_SCORING = 0.5  # Of the time, as is the next.
_SHARE_FOR_VALIDATION = 0.04
_FEWEST_ROWS = 2


def plan_round(
    settings: TuneSettings, documents: list[Document], earlier: Round | None, run: Path
) -> TunePlan:
    """`earlier` is the round whose model the new one goes on from."""
    history = history_of(settings.folder)
    if earlier:
        held_out = earlier.held_out_among(documents)
        held_out_by = earlier.plan.held_out_by
    else:
        held_out, held_out_by = hold_out(documents, history)
    most_gaps = _gaps_in(held_out, settings, is_update=bool(earlier))
    candidates = apart_from(held_out, documents)
    if earlier:
        candidates = earlier.changed_among(candidates)
    if not candidates:
        raise CodetuneError(
            f"All files of {settings.folder} are near copies of each other. Name a folder with more code."
        )
    candidates.sort(key=lambda document: history.changed.get(document.location, math.inf))

    choice = choose_model(settings.model, earlier.plan if earlier else None, documents, run)
    _refuse_a_test_that_is_known(choice.model, held_out)
    overhead = _STARTING + _WRITES_AND_READS * choice.saving_seconds
    seconds = (settings.seconds or math.inf) - overhead
    seconds_for = functools.partial(_scoring_seconds, choice, held_out, 3 if earlier else 2)
    gaps = most_gaps
    while not settings.gaps and gaps > FEWEST_GAPS and seconds_for(gaps) > _SHARE_FOR_SCORING * seconds:
        gaps -= 1

    # Training reads its validation before its first step and after its last. An update has none of its own.
    validation_seconds = 2 * choice.reading_seconds / choice.characters_per_token
    by_size = sorted(held_out, key=lambda document: document.characters)
    validation = [] if earlier else _within(by_size, _SHARE_FOR_VALIDATION * seconds / validation_seconds)
    other_seconds = seconds_for(gaps) + validation_seconds * _characters(validation)

    affordable = (seconds - other_seconds) / choice.training_seconds
    fewest = _FEWEST_ROWS * row_length(choice.model)
    if affordable < fewest:
        least = overhead + seconds_for(gaps) + fewest * choice.training_seconds
        raise UsageError(
            f"--time {settings.time} is too short for {choice.model} on this machine. "
            f"Allow at least {math.ceil(1.2 * least / 60)}m."
        )
    training = _within(candidates, affordable * choice.characters_per_token) or candidates[:1]
    tokens = _characters(training) / choice.characters_per_token
    tokens *= usual_epochs(math.ceil(tokens / row_length(choice.model)))

    choices = {"model": choice.line, "held_out": _held_out_line(held_out, held_out_by, earlier)}
    choices["training"] = _training_line(training, candidates, bool(earlier))
    if gaps < most_gaps:
        choices["gaps"] = choice_line(
            f"Only {gaps} gaps are scored", "more would leave no time to train", "--gaps"
        )
    return TunePlan(
        model=find_model(choice.model).id,
        lora_rank=choice.method.lora_rank,
        quantize=choice.method.quantize,
        download=download_size(choice.model),
        seconds=overhead + other_seconds + min(tokens, affordable) * choice.training_seconds,
        held_out=_paths(held_out),
        held_out_by=held_out_by,
        validation=_paths(validation),
        training=_paths(training),
        tokens=int(affordable) if settings.seconds else None,
        saving_seconds=choice.saving_seconds,
        gaps=gaps,
        retrieval_tokens=policy_of().retrieval_tokens,
        choices=choices,
    )


def announce(plan: TunePlan) -> None:
    for line in plan.choices.values():
        log.info("%s", line)
    if plan.download is None:
        log.info("The weights of %s will be downloaded, unless they are here already.", plan.model)
    else:
        log.info(
            "%s will be downloaded.", f"{size_text(plan.download)} of weights" if plan.download else "Nothing"
        )
    log.info("Training and scoring should take about %s in all.", duration_text(plan.seconds))


def _gaps_in(held_out: list[Document], settings: TuneSettings, is_update: bool) -> int:
    """Return how many of the wanted gaps the test has, and refuse one that is too small to say anything."""
    gaps = cut_gaps(list(map(SourceFile.of, held_out)), settings.gaps or GAPS, seed=0)
    if len(gaps) >= FEWEST_GAPS and len({gap.file for gap in gaps}) >= 2:
        return len(gaps)
    if is_update:
        raise CodetuneError(
            f"Too few of the files that {settings.out} held out are still in {settings.folder}. "
            "Pass --overwrite to start again with a new test."
        )
    raise CodetuneError(
        f"{settings.folder} has too little code to score a model: a fifth of it must make two files of some length. "
        f"Name a larger folder, or try retrieval alone with `codetune serve --model MODEL --repo {settings.folder}`."
    )


def _refuse_a_test_that_is_known(model: str, held_out: list[Document]) -> None:
    names = [names_of(document.content_hash, document.repo, document.path) for document in held_out]
    if count := count_trained_on(find_model(model).folder, names):
        raise CodetuneError(
            f"{model} was trained on {count} of the {len(held_out)} files of the test, so no verdict would be fair. "
            "Pass its base as --model. To update a tuned model, repeat the command that made it."
        )


def _scoring_seconds(choice: ModelChoice, held_out: list[Document], models: int, gaps: int) -> float:
    """Return the time that the models take for so many gaps, alone and with retrieval."""
    policy = policy_of()
    sizes = [document.characters / choice.characters_per_token for document in held_out]
    apart = gaps * statistics.fmean(min(size / 2, policy.prompt_tokens) for size in sizes)
    # The gaps of a file that fits in a prompt share what was read of it, unless snippets stand before that.
    shared = min(apart, sum(size * max(size / policy.prompt_tokens, 1) for size in sizes))
    tokens = [shared, apart + gaps * policy.retrieval_tokens if policy.retrieval_tokens else shared]
    if choice.fills_gaps:  # Such a model is asked once more with the suffix.
        tokens += [count + gaps * LINES_BELOW * _TOKENS_OF_A_LINE for count in tokens]
    return models * (sum(tokens) * choice.reading_seconds + len(tokens) * gaps * _SECONDS_OF_A_GAP)


def _within(documents: list[Document], characters: float) -> list[Document]:
    """Take documents in order, and pass over one that would exceed the characters."""
    chosen = []
    for document in documents:
        if document.characters <= characters:
            chosen.append(document)
            characters -= document.characters
    return chosen


def _characters(documents: Iterable[Document]) -> int:
    return sum(document.characters for document in documents)


def _paths(documents: Iterable[Document]) -> tuple[str, ...]:
    return tuple(document.location for document in documents)


def _held_out_line(held_out: list[Document], held_out_by: str, earlier: Round | None) -> str:
    files = counted(len(held_out), "file")
    if earlier:
        return choice_line(
            f"The test keeps its {files}", "the earlier model must be scored alike", "--overwrite"
        )
    if held_out_by == "commit":
        return f"The test is {files} that the newest commits added."
    return f"The test is {files}, drawn by their paths, because git shows too few that were added lately."


def _training_line(training: list[Document], candidates: list[Document], is_update: bool) -> str:
    files = counted(len(candidates), "changed file" if is_update else "other file")
    size = f"{count_text(_characters(training))} characters"
    if len(training) == len(candidates):
        return f"Training takes the {files}, with {size}."
    return choice_line(
        f"Training takes {len(training):,} of the {files}, newest first, with {size}", "no more fit", "--time"
    )
