"""Chooses the model and the way to train it, by dry runs of training on a sample of the code."""

import importlib.util
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import orjson
import torch
from huggingface_hub import errors, snapshot_download, utils

from codetune.completion.prompts import Prompter
from codetune.errors import CodetuneError
from codetune.inference.generator import Generator
from codetune.models.files import find_model
from codetune.options import choice_line
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.preprocess.recipe import Packing
from codetune.preprocess.settings import DEFAULT_MODEL
from codetune.sources.document import Document
from codetune.train import TrainResult, TrainSettings, train
from codetune.tune.results import TunePlan

# The bases under Apache-2.0 that are small enough for completion. The 3B is for research only.
GPU_MODELS = ("Qwen/Qwen2.5-Coder-7B", "Qwen/Qwen2.5-Coder-1.5B", "Qwen/Qwen2.5-Coder-0.5B")

_LORA_RANK = 16
_SAMPLE_FILES = 40
_DISK_BYTES_A_SECOND = 5e8  # Assumed.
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
    training_seconds: float  # For a token, as is the next.
    reading_seconds: float
    saving_seconds: float
    fills_gaps: bool


def has_gpu() -> bool:
    return torch.cuda.is_available()


def row_length(model: str) -> int:
    return min(find_model(model).context or Packing.seq_length, Packing.seq_length)


def choose_model(
    asked: str | None, earlier: TunePlan | None, documents: list[Document], run: Path
) -> ModelChoice:
    """Take the first model that fits in any way and is quick enough. An update keeps its earlier model and method.

    `run` is where the run will be, which must have the disk for it.
    """
    methods = [Method(), Method(_LORA_RANK)]
    if has_gpu() and importlib.util.find_spec("bitsandbytes"):
        methods.append(Method(_LORA_RANK, "4bit"))
    if earlier:
        models = [earlier.model]
        reason = "it was tuned here before"
        methods = [Method(earlier.lora_rank, earlier.quantize)]
    elif asked:
        models = [asked]
        reason = "it was named"
    elif has_gpu():
        models = list(GPU_MODELS)
        reason = "it is the largest that trains on this GPU and completes quickly"
    else:
        models = [DEFAULT_MODEL]
        reason = "there is no GPU"

    advice: tuple[str, ...] = ()
    for model in models:
        generator = Generator(find_model(model), trust_remote_code=False)
        if generator.traits.spy:
            raise CodetuneError(
                f"{model} reads SPy, which pays only for a large corpus. Pass another --model."
            )
        with _sample_shards(model, documents) as (shards, characters_per_token):
            for method in methods:
                needs = _dry_run(shards, method, run)
                advice = needs.ways_to_fit
                training = float(needs.seconds or 0) / needs.tokens
                # Training takes a forward pass and two backward ones, or only one for frozen weights.
                reading = training * needs.devices / (2 if method.lora_rank else 3)
                is_quick = model == models[-1] or reading * _PROMPT_TOKENS <= _LONGEST_WAIT
                if needs.fits and is_quick:
                    line = choice_line(f"{model} is trained {method.name}", reason, "--model")
                    # At its peak, the disk has two checkpoints.
                    saving = (needs.disk or 0) / 2 / _DISK_BYTES_A_SECOND
                    fills_gaps = Prompter(generator).fills_gaps
                    return ModelChoice(
                        model, method, line, characters_per_token, training, reading, saving, fills_gaps
                    )
    raise CodetuneError(
        f"{models[-1]} cannot be trained on this machine. Pass a smaller --model. {' '.join(advice)}"
    )


def download_size(model: str) -> int | None:
    """Return the bytes of weights that are still to be fetched, or None if the Hub does not say."""
    if find_model(model).revision is None:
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
        yield settings.out, preprocess(settings).characters_per_token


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
