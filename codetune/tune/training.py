"""Runs `preprocess` and `train` for a round."""

import logging
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError
from codetune.models.runs import FINAL
from codetune.options import flag
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.progress import OnProgress
from codetune.retrieval.checkout import path_in_repository
from codetune.sources.checkouts import LICENSE_FILE, checkout_of
from codetune.sources.document import Document
from codetune.sources.patterns import pattern_for
from codetune.train import TrainSettings, train
from codetune.tune.choosing import quietly, row_length
from codetune.tune.rounds import Round, run_of, shards_of
from codetune.tune.settings import TuneSettings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKPOINTS = 180
_SHARE_FOR_SAVING = 0.04  # Of the time, at most.
_POINTS_OF_THE_CURVE = 50
_LEAST_SECONDS = 1


def make_shards(current: Round, older: list[Document], out: Path, on_progress: OnProgress) -> None:
    """Preprocess the round's training files. Their text comes from `older`, the code without the test's lines."""
    plan = current.plan
    root = checkout_of(Path(current.folder)) or Path(current.folder)
    texts = {path_in_repository(document): document.text for document in older}
    with tempfile.TemporaryDirectory() as temporary, _in_tunes_words():
        copy = Path(temporary, root.name or "code")
        for path in plan.training:
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            (copy / path).write_bytes(texts[path].encode())
        for file in root.iterdir():  # The manifest and the model's card name the licence.
            if LICENSE_FILE.fullmatch(file.name) and file.is_file() and not file.is_symlink():
                shutil.copy(file, copy)
        settings = PreprocessSettings(
            dataset=(str(copy),),
            out=shards_of(out, current.number),
            overwrite=True,
            model=plan.model,
            seq_length=row_length(plan.model),
            spy=False,
            filters="none",
            include=tuple(map(pattern_for, plan.training)),
            validation_fraction=0,
        )
        preprocess(settings, on_progress)


def length_of(current: Round, out: Path) -> dict[str, int]:
    """Return the training options that a resumed run must have again: its steps, its batch and its intervals."""
    with _in_tunes_words():
        usual = train(replace(_settings_of(current, out), dry_run=True))
    seconds_of_a_step = float(usual.seconds or _LEAST_SECONDS) / usual.steps
    seconds_between_saves = max(_SECONDS_BETWEEN_CHECKPOINTS, current.plan.saving_seconds / _SHARE_FOR_SAVING)
    return {
        "max_steps": usual.steps,
        "global_batch": usual.global_batch,
        "save_every": math.ceil(seconds_between_saves / seconds_of_a_step),
        "log_every": math.ceil(usual.steps / _POINTS_OF_THE_CURVE),
    }


def train_round(
    current: Round, out: Path, seconds: float, report_to: tuple[str, ...], on_progress: OnProgress
) -> None:
    """Train or resume the round's run within `seconds`, unless it has finished already."""
    settings = _settings_of(current, out)
    if (settings.out / FINAL).exists():
        return
    length: dict[str, Any] = current.length or {}
    allowed = None if seconds == math.inf else f"{max(seconds, _LEAST_SECONDS):.0f}s"
    with _in_tunes_words():
        result = train(
            replace(settings, resume=True, time=allowed, report_to=report_to, **length), on_progress
        )
    for line in result.choices.values():
        log.info("%s", _without_other_flags(line))
    if result.steps < length["max_steps"]:
        log.info("To keep the time, training took %d of its %d steps.", result.steps, length["max_steps"])


def _settings_of(current: Round, out: Path) -> TrainSettings:
    plan = current.plan
    return TrainSettings(
        shards=(str(shards_of(out, current.number)),),
        out=run_of(out, current.number),
        model=str(run_of(out, current.parents[-1])) if current.parents else plan.model,
        lora_rank=plan.lora_rank,
        quantize=plan.quantize,
        keep_checkpoints=1,
    )


@contextmanager
def _in_tunes_words() -> Iterator[None]:
    """Hide the notes of `preprocess` or `train`, and strip their errors of advice on flags that `tune` lacks."""
    try:
        with quietly():
            yield
    except CodetuneError as error:
        if (told := _without_other_flags(str(error))) != str(error):
            error.args = (f"{told} Run the same command to go on, or try another --model or --exclude.",)
        raise


def _without_other_flags(message: str) -> str:
    """Drop each sentence, except the first, that names a flag which `tune` does not have."""
    own = {flag(field.name) for field in fields(TuneSettings)}
    first, *others = re.split(r"(?<=\.) ", message)
    kept = [sentence for sentence in others if own.issuperset(re.findall(r"--[\w-]+", sentence))]
    return " ".join([first, *kept])
