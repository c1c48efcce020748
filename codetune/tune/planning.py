"""Plans a round: the model, and how much training fits in the time. The clock then keeps the plan honest."""

import logging
import math

from codetune.options import choice_line
from codetune.retrieval.checkout import path_in_repository
from codetune.sources.document import Document
from codetune.sources.history import ages_of
from codetune.train.resolve import usual_epochs
from codetune.tune.choosing import ModelChoice, row_length
from codetune.tune.results import TunePlan
from codetune.tune.settings import TuneSettings
from codetune.tune.splitting import Replay
from codetune.units import count_text, counted, duration_text, size_text

log = logging.getLogger(__name__)

# Of --time, in a round that trains. The tuned model takes less, since it is scored in one way only.
SHARE_FOR_THE_BASE = 0.22
_SHARE_FOR_TRAINING = 0.62
_TOKENS_THAT_MATTER = 200_000  # What has surely saved three points of characters, in docs/benchmarks.md.
_MARGIN = 1.1  # On the --time that is advised.
_TOKENS_READ_FOR_A_LINE = 100  # This and the next serve only to estimate how long a round takes.
_SECONDS_OF_A_LINE = 0.18  # On a CPU. A card takes less.


def plan_round(
    settings: TuneSettings, choice: ModelChoice, test: Replay, untrained: list[Document], is_update: bool
) -> TunePlan:
    """Plan to train on as many `untrained` files as fit in the time, newest first, or on none if too few fit.

    `is_update` says that an earlier round has tuned the model already.
    """
    ages = ages_of(settings.folder)
    untrained = sorted(untrained, key=lambda document: ages.get(document.location, math.inf))
    allowed = settings.seconds or math.inf
    seconds_for_steps = _SHARE_FOR_TRAINING * allowed - choice.finishing_seconds
    affordable_tokens = seconds_for_steps / choice.training_seconds_per_token
    needed_tokens = min(_tokens_for(untrained, choice), _TOKENS_THAT_MATTER)
    training = _first_that_fill(untrained, affordable_tokens * choice.characters_per_token)
    choices = {"model": choice.line, "held_out": _test_line(test)}
    if not untrained:
        choices["training"] = "No file is left to train on, so this round only scores."
    elif affordable_tokens < needed_tokens:
        training = []
        choices["training"] = _too_little_time_line(settings, choice, affordable_tokens, needed_tokens)
    else:
        choices["training"] = _training_line(training, untrained, is_update)

    seconds = _expected_seconds(choice, test, training, is_update)
    return TunePlan(
        model=choice.model,
        lora_rank=choice.method.lora_rank,
        quantize=choice.method.quantize,
        download=choice.download,
        seconds=min(seconds, allowed),
        held_out=test.paths,
        since=test.since,
        training=tuple(map(path_in_repository, training)),
        left_out=len(untrained) - len(training),
        saving_seconds=choice.saving_seconds,
        finishing_seconds=choice.finishing_seconds,
        gaps=len(test.gaps),
        choices=choices,
    )


def announce(plan: TunePlan) -> None:
    for line in plan.choices.values():
        log.info("%s", line)
    if plan.download is None:
        log.info("The weights of %s will be downloaded, unless they are here already.", plan.model)
    elif plan.download:
        log.info("%s of weights will be downloaded.", size_text(plan.download))
    log.info("This should take about %s.", duration_text(plan.seconds))


def _expected_seconds(choice: ModelChoice, test: Replay, training: list[Document], is_update: bool) -> float:
    """Estimate the time to train and to score. An update also scores the earlier tuned model."""
    models = 1  # The base model.
    if is_update:
        models += 1
    if training:
        models += 1
    ways = models + 1  # Each model reads a line once, but the base model types it with retrieval and without.
    reading_seconds = _TOKENS_READ_FOR_A_LINE * choice.reading_seconds_per_token * models
    seconds = len(test.gaps) * (reading_seconds + _SECONDS_OF_A_LINE * ways)
    if training:
        tokens = _tokens_for(training, choice)
        seconds += choice.finishing_seconds + tokens * choice.training_seconds_per_token
    return seconds


def _tokens_for(documents: list[Document], choice: ModelChoice) -> float:
    """Return the tokens of a run on some files, which makes several passes if they are few."""
    tokens = _characters(documents) / choice.characters_per_token
    return tokens * usual_epochs(max(math.ceil(tokens / row_length(choice.model)), 1))


def _first_that_fill(documents: list[Document], characters: float) -> list[Document]:
    """Return the first documents, up to and with the one that reaches so many characters."""
    chosen = []
    for document in documents:
        if characters > 0:
            chosen.append(document)
            characters -= len(document.text)
    return chosen


def _characters(documents: list[Document]) -> int:
    return sum(len(document.text) for document in documents)


def _test_line(test: Replay) -> str:
    lines = f"{len(test.gaps):,} lines in {counted(len(test.paths), 'file')}"
    if test.since:
        return f"The test is up to {lines}, all added since commit {test.since[:10]}."
    return (
        f"The test is up to {lines} that are drawn by their paths, because git shows too little that is new."
    )


def _too_little_time_line(
    settings: TuneSettings, choice: ModelChoice, affordable: float, needed: float
) -> str:
    training_seconds = needed * choice.training_seconds_per_token + choice.finishing_seconds
    least_seconds = training_seconds / _SHARE_FOR_TRAINING
    minutes = math.ceil(_MARGIN * least_seconds / 60)
    percent = math.floor(100 * max(affordable, 0) / needed)
    return (
        f"Nothing is trained, because --time {settings.time} allows {percent}% of {count_text(int(needed))} tokens, "
        f"which is too little to matter. --time {minutes}m would train them all."
    )


def _training_line(training: list[Document], untrained: list[Document], is_update: bool) -> str:
    files = counted(len(untrained), "untrained file" if is_update else "file")
    size = f"{count_text(_characters(training))} characters"
    if len(training) == len(untrained):
        return f"Training takes {files}, with {size}."
    choice = f"Training takes the {len(training):,} latest changed of {files}, with {size}"
    return choice_line(choice, "no more fit, and the next round takes the next", "--time")
