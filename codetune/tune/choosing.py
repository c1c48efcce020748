"""Chooses the model and the way to train it, by dry runs of training on a sample of the code."""

import importlib.util
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import orjson
import torch
from huggingface_hub import errors, snapshot_download, utils

from codetune.errors import CodetuneError
from codetune.inference.devices import count_parameters, has_cards
from codetune.inference.generator import Generator
from codetune.models.files import find_model
from codetune.options import choice_line
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.preprocess.recipe import Packing
from codetune.preprocess.settings import DEFAULT_MODEL
from codetune.sources.document import Document
from codetune.train import TrainResult, TrainSettings, train
from codetune.train.distributed import speeds
from codetune.train.dry_run import free_disk
from codetune.tune.results import TunePlan

# The bases under Apache-2.0 that are small enough for completion. The 3B is for research only.
GPU_MODELS = ("Qwen/Qwen2.5-Coder-7B", "Qwen/Qwen2.5-Coder-1.5B", "Qwen/Qwen2.5-Coder-0.5B")

_LORA_RANK = 16
_SAMPLE_FILES = 40
_DISK_BYTES_A_SECOND = 5e8  # Assumed.
_BYTES_OF_A_WEIGHT = 2
_SECONDS_TO_START = 15
_SHARE_FOR_FINISHING = 0.25  # Of the time. If whole weights take longer to save, adapters are trained.
_QUICK_FINISH = 60  # Seconds.
_PROMPT_TOKENS = 1500
_LONGEST_WAIT = 0.5  # Seconds for reading such a prompt, if a completion is to come while it is still wanted.


@dataclass(frozen=True)
class Method:
    lora_rank: int | None = None
    quantize: Literal["none", "4bit"] = "none"

    @property
    def name(self) -> str:
        if self.quantize != "none":
            return "with QLoRA"
        return "with LoRA" if self.lora_rank else "whole"


@dataclass(frozen=True)
class ModelChoice:
    model: str
    method: Method
    line: str
    characters_per_token: float
    training_seconds_per_token: float
    reading_seconds_per_token: float
    saving_seconds: float  # For one checkpoint.
    finishing_seconds: float  # For training's start, its export, and loading that.
    download: int | None


def row_length(model: str) -> int:
    return min(find_model(model).context or Packing.seq_length, Packing.seq_length)


def usual_methods() -> list[Method]:
    """Return the ways to train, from the one that needs the most memory."""
    methods = [Method(), Method(_LORA_RANK)]
    if has_cards() and importlib.util.find_spec("bitsandbytes"):
        methods.append(Method(_LORA_RANK, "4bit"))
    return methods


def choose_model(
    asked: str | None, earlier: TunePlan | None, documents: list[Document], run: Path, seconds: float | None
) -> ModelChoice:
    """Take the first candidate model that completes quickly enough, and that some method can train on this machine.

    `asked` is --model. `earlier` is the plan that last trained here, whose model and method are kept.
    `run` is the folder that training will write to, and `seconds` is --time.
    """
    methods = usual_methods()
    if earlier:
        methods = [Method(earlier.lora_rank, earlier.quantize)]
    models, reason = _candidates(asked, earlier)
    for model in models:
        if Generator(find_model(model), trust_remote_code=False).traits.spy:
            raise CodetuneError(
                f"{model} reads SPy, which pays only for a large corpus. Pass another --model."
            )
        parameters = count_parameters(find_model(model), trust_remote_code=False)
        has_smaller_rival = model != models[-1]
        if has_smaller_rival and _reading_seconds(parameters) * _PROMPT_TOKENS > _LONGEST_WAIT:
            continue
        # Take the first method that finishes soon enough, or if none does, the one that finishes soonest.
        longest_finish = max(_SHARE_FOR_FINISHING * (seconds or math.inf), _QUICK_FINISH)
        fitting = []
        for choice in _ways_that_fit(model, parameters, methods, reason, documents, run):
            if choice.finishing_seconds <= longest_finish:
                return choice
            fitting.append(choice)
        if fitting:
            return min(fitting, key=lambda choice: choice.finishing_seconds)
    raise CodetuneError(
        f"{models[-1]} cannot be trained with the memory and the disk that are free here. "
        "Pass a smaller --model or another --out, or stop other programs."
    )


def _candidates(asked: str | None, earlier: TunePlan | None) -> tuple[list[str], str]:
    """Return the models to try, the largest first, and the reason to give the user for the one that is taken."""
    if earlier:
        return [earlier.model], "it was tuned here before"
    if asked:
        return [asked], "it was named"
    if has_cards():
        return list(GPU_MODELS), "it is the largest that trains on this GPU and completes quickly"
    return [DEFAULT_MODEL], "there is no GPU"


def _ways_that_fit(
    model: str, parameters: int, methods: list[Method], reason: str, documents: list[Document], run: Path
) -> Iterator[ModelChoice]:
    """Yield a choice for each method that a dry run shows to fit in memory and, with the download, on disk."""
    download = download_size(model)
    reading_seconds = _reading_seconds(parameters)
    weight_bytes = _BYTES_OF_A_WEIGHT * parameters
    with _sample_shards(model, documents) as (shards, characters_per_token):
        for method in methods:
            needs = _dry_run(shards, method, run)
            disk = needs.disk or 0
            if needs.fits and disk + (download or 0) <= free_disk(run):
                yield ModelChoice(
                    model=find_model(model).id,
                    method=method,
                    line=choice_line(f"The model is {model}, trained {method.name}", reason, "--model"),
                    characters_per_token=characters_per_token,
                    training_seconds_per_token=float(needs.seconds or 0) / needs.tokens,
                    reading_seconds_per_token=reading_seconds,
                    saving_seconds=(needs.checkpoint_size or 0) / _DISK_BYTES_A_SECOND,
                    finishing_seconds=_SECONDS_TO_START + (disk + 2 * weight_bytes) / _DISK_BYTES_A_SECOND,
                    download=download,
                )


def _reading_seconds(parameters: int) -> float:
    """Return the time that one device takes for a token of a prompt."""
    operations = 2 * parameters  # A multiplication and an addition for each weight.
    on_gpu = has_cards()
    if on_gpu:
        return operations / (speeds.SHARE_ON_A_GPU * speeds.matrix_speed(on_gpu, torch.float16))
    return operations / speeds.matrix_speed(on_gpu, torch.float32)


def download_size(model: str) -> int | None:
    """Return the bytes of weights that are still to be fetched, or None if the Hub does not say."""
    if find_model(model).revision is None:  # It is not on the Hub, so its files are already here.
        return 0
    try:
        with utils.disable_progress_bars():
            files = snapshot_download(model, allow_patterns=["*.safetensors"], dry_run=True)
    except (OSError, errors.HfHubHTTPError):
        return None
    return sum(file.file_size or 0 for file in files if file.will_download)


@contextmanager
def quietly(level_shown: int = logging.WARNING) -> Iterator[None]:
    """Hold back a stage's notes, which name flags that `tune` does not have."""
    log = logging.getLogger("codetune")
    level = log.level
    log.setLevel(level_shown)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def _sample_shards(model: str, documents: list[Document]) -> Iterator[tuple[Path, float]]:
    """Yield a shard folder of some of the code, and its characters per token."""
    sample = documents[:: len(documents) // _SAMPLE_FILES + 1]
    with tempfile.TemporaryDirectory() as folder, quietly(logging.ERROR):
        source = Path(folder, "sample.jsonl")
        source.write_bytes(b"\n".join(orjson.dumps({"content": document.text}) for document in sample))
        settings = PreprocessSettings(
            dataset=(str(source),),
            out=Path(folder, "shards"),
            model=model,
            seq_length=row_length(model),
            filters="none",
            control_tokens="text",
            validation_fraction=0,
            workers=1,
        )
        yield Path(folder, "shards"), preprocess(settings).characters_per_token


def _dry_run(shards: Path, method: Method, run: Path) -> TrainResult:
    return train(
        TrainSettings(
            shards=(str(shards),),
            out=run,
            overwrite=True,
            lora_rank=method.lora_rank,
            quantize=method.quantize,
            keep_checkpoints=1,
            save_every=1,  # So that it counts a checkpoint beside the one that is being written.
            dry_run=True,
        )
    )
