"""Fills in what `codetune evaluate` was not told: the models, the code to judge them on, and an answer's length."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from codetune.errors import CodetuneError, UsageError
from codetune.evaluate.settings import COMPLETION, EvaluateSettings
from codetune.models.runs import DEFAULT_RUN, FINAL, RunState, latest_state
from codetune.options import choice_line
from codetune.shards.folder import ShardFolder
from codetune.shards.manifest import Manifest

log = logging.getLogger(__name__)

_TOKENS_OF_AN_ANSWER = 512
_TOKENS_OF_A_GAP = 64  # A gap has at most 160 characters.


def resolve(settings: EvaluateSettings) -> EvaluateSettings:
    """Fill in the defaults. If the last model is a run, it can supply the dataset, and its base model as a rival."""
    if not settings.model and latest_state(DEFAULT_RUN) is None:
        raise UsageError(
            f"There is no run in {DEFAULT_RUN}/ to evaluate. Name a run or a model with --model."
        )
    models = settings.model or (str(DEFAULT_RUN),)
    run = Path(models[-1]).expanduser()
    state = latest_state(run.parent if run.name == FINAL else run)

    names_only_a_model = len(models) == 1 and not (settings.dataset or settings.benchmark)
    wants_its_base = not settings.model or names_only_a_model

    dataset = settings.dataset
    manifest = None
    if dataset is None and settings.benchmark in (None, COMPLETION):
        if state is None:
            raise UsageError(f"{models[-1]} is not a run. Name a --dataset or a --benchmark to judge it on.")
        dataset, manifest = _shards_of(state, models[-1])
        log.info(
            choice_line(
                f"The held-out files of {dataset} are scored", "the run trained on the others", "--dataset"
            )
        )

    if state and wants_its_base and _base_compares(state, manifest):
        models = (state.identity["model"], *models)
        log.info(choice_line(f"The run is compared with {models[0]}", "it started from that", "--model"))

    usual_length = _TOKENS_OF_A_GAP if settings.benchmark == COMPLETION else _TOKENS_OF_AN_ANSWER
    return replace(
        settings, model=models, dataset=dataset, max_new_tokens=settings.max_new_tokens or usual_length
    )


def _shards_of(state: RunState, run: str) -> tuple[str, Manifest]:
    """Return the first of a run's shard folders that holds anything out, or else the first that is still there."""
    found = []
    for name in [*state.folders, "shards"]:
        with suppress(CodetuneError):
            manifest = ShardFolder(name).manifest()
            if manifest.fingerprint in state.identity["shards"]:
                found.append((name, manifest))
    if not found:
        raise CodetuneError(
            f"The shards that {run} trained on have moved or changed. Name them with --dataset."
        )
    for name, manifest in found:
        if manifest.splits["validation"].documents > 0:
            return name, manifest
    return found[0]


def _base_compares(state: RunState, manifest: Manifest | None) -> bool:
    """Tell whether a run has a base model that can be scored beside it, on these shards if any are given."""
    if state.identity["from_scratch"]:
        return False
    if manifest and (manifest.holds_spy or (manifest.kind != "code" and manifest.tokenizer.added_tokens)):
        log.info("The base model may lack the tokens of these shards, so it is left out.")
        return False
    return True
