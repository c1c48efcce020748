"""What the user may say about a run, and what the run reports when it ends."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from codetune.errors import UsageError
from codetune.models.runs import DEFAULT_RUN
from codetune.options import (
    MOST_USED,
    Count,
    Interval,
    Options,
    flag,
    option,
    refuse_together,
    refuse_unused,
    required,
)
from codetune.units import parse_duration, parse_size

Scheduler = Literal[
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "polynomial",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "warmup_stable_decay",
]

_WARMUP = 0.03


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Options):
    shards: tuple[str, ...] = required(MOST_USED, "A shard folder or its URL. Repeat it to mix several.")
    weight: tuple[float, ...] = option((), "Data", "Each folder's share of the tokens. By default, its size.")
    cache_size: str | None = option(
        None, "Data", "The most disk for remote shards on a node: 50GB. By default, 20GB."
    )
    cross_document_attention: bool = option(False, "Data", "Let the documents in a row see each other.")

    model: str | None = option(
        None, MOST_USED, "A Hub id, folder, adapter or run. By default, the manifest's."
    )
    from_scratch: bool = option(False, "Model", "Take the model's architecture with random weights.")
    lora_rank: int | None = option(
        None, MOST_USED, "Train LoRA adapters of this rank, not all weights.", low=1
    )
    lora_alpha: float | None = option(None, "Model", "LoRA's scale. By default, twice the rank.", low=1)
    lora_dropout: float = option(0.0, "Model", "Dropout before the adapters.", low=0, high=0.99)
    quantize: Literal["none", "4bit"] = option(
        "none", MOST_USED, "With LoRA, keep the frozen weights in 4 bits (QLoRA)."
    )
    trust_remote_code: bool = option(False, "Model", "Run code from the repository that --model names.")

    epochs: float | None = option(
        None,
        MOST_USED,
        "Passes over the data. By default one, or more of a small corpus.",
        low=1e-9,
        high=1e9,
    )
    max_steps: Count | None = option(None, "Length", "Train for this many optimiser steps instead.", low=1)
    time: str | None = option(
        None, "Length", "End the steps within this time, such as 2h, if need be by a quicker schedule."
    )

    batch_size: int | None = option(
        None, "Optimiser", "Rows that a device takes at once. By default, what fits.", low=1
    )
    gradient_accumulation: int | None = option(
        None, "Optimiser", "Batches in a step. By default up to 8.", low=1
    )
    global_batch: int | None = option(None, "Optimiser", "Or the rows in a step, over all devices.", low=1)
    learning_rate: float | None = option(
        None, MOST_USED, "The peak. By default it follows the model's width, or is 2e-4 with LoRA.", low=0
    )
    new_token_rate: float | None = option(
        None, "Optimiser", "The peak for tokens that are new to the model. By default, far higher.", low=0
    )
    lr_scheduler: Scheduler = option("cosine", "Optimiser", "How the rate moves after the warm-up.")
    warmup: float | None = option(
        None, "Optimiser", f"Steps, or below 1 a share. By default, {_WARMUP}.", low=0
    )
    weight_decay: float = option(0.05, "Optimiser", "AdamW's, for all but norms and biases.", low=0)
    seed: int = option(0, "Optimiser", "Decides the order of the rows, and dropout.", low=0, high=2**32 - 1)

    devices: int | None = option(None, MOST_USED, "Ranks to start. By default all GPUs, else one.", low=1)
    zero: int | None = option(
        None, "Hardware", "DeepSpeed's stage, or 0 for none. 2 on several GPUs, else 0.", low=0, high=3
    )
    offload: bool = option(False, "Hardware", "Keep the optimiser in RAM; at stage 3, the weights too.")
    deepspeed: Path | None = option(None, "Hardware", "Your own DeepSpeed JSON file, instead of those two.")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", "Hardware", "auto takes bf16 where native."
    )
    gradient_checkpointing: bool | None = option(
        None, "Hardware", "Recompute activations to save memory. By default, if a row does not fit otherwise."
    )
    compile: bool | None = option(None, "Hardware", "Compile the layers. By default, in a long run on a GPU.")

    out: Path = option(DEFAULT_RUN, MOST_USED, "The folder for checkpoints, metrics.jsonl and final/.")
    log_every: Interval = option(10, "Output", "Steps between lines of metrics.jsonl, or 'epoch'.")
    eval_every: Interval | None = option(
        None, "Output", "Steps between evaluations, or 'epoch'. By default 500, or more for a large split."
    )
    save_every: Interval = option(500, "Output", "Steps between checkpoints, or 'epoch'.")
    keep_checkpoints: int = option(2, "Output", "How many of the latest checkpoints stay.", low=1)
    keep_best: bool = option(False, "Output", "Export the weights with the lowest validation loss.")
    resume: bool = option(False, MOST_USED, "Carry on from the last whole checkpoint in --out.")
    resume_from: Path | None = option(None, "Output", "Carry on from this checkpoint.")
    overwrite: bool = option(False, "Output", "Replace an earlier run in --out.")
    report_to: tuple[str, ...] = option((), "Output", "Also log to tensorboard, wandb, mlflow or the like.")
    run_name: str | None = option(None, "Output", "The run's name in those tools and in the model card.")
    dry_run: bool = option(False, MOST_USED, "Print steps, time, memory and disk. Loads no weights.")
    gpu_memory: str | None = option(None, "Output", "With --dry-run, plan for cards of this size: 24GB.")

    trainer_arg: tuple[str, ...] = option((), "The rest", "KEY=VALUE for another TrainingArguments field.")

    def _check(self) -> None:
        if not self.shards or not all(self.shards):
            raise UsageError("--shards is empty. Name a folder that `codetune preprocess` wrote.")
        has_one_weight_each = len(self.weight) == len(self.shards)
        if self.weight and not (has_one_weight_each and all(0 < share < math.inf for share in self.weight)):
            raise UsageError(
                f"Give one positive --weight for each of the {len(self.shards)} --shards, or none."
            )
        for name in ("log_every", "eval_every", "save_every"):
            if getattr(self, name) is None:
                continue
            value = str(getattr(self, name))
            if value != "epoch" and not (value.isdecimal() and int(value) > 0):
                raise UsageError(f"{flag(name)} takes a number of steps or 'epoch', not {value!r}.")
        for pair in _EXCLUSIVE:
            refuse_together(self, *pair)
        if self.lora_rank is None:
            refuse_unused(self, "lora_alpha", "lora_dropout", "quantize", where="without --lora-rank")
        if not self.dry_run:
            refuse_unused(self, "gpu_memory", where="without --dry-run")
        parsers = {"gpu_memory": parse_size, "cache_size": parse_size, "time": parse_duration}
        for name, parse in parsers.items():
            try:
                if getattr(self, name) is not None:
                    parse(getattr(self, name))
            except ValueError as error:
                raise UsageError(f"{flag(name)}: {error}") from error
        self._check_schedule()
        if self.trust_remote_code and not self.model:
            raise UsageError(
                "--trust-remote-code needs --model, so that you choose whose code runs, not a manifest."
            )

    def _check_schedule(self) -> None:
        if self.lr_scheduler == "constant" and self.warmup:
            refuse_unused(self, "warmup", where="with --lr-scheduler constant, unlike constant_with_warmup")
        shape = _SHAPES.get(self.lr_scheduler)
        if shape and "lr_scheduler_kwargs" not in str(self.trainer_arg):
            raise UsageError(
                f"--lr-scheduler {self.lr_scheduler} needs its shape. Add --trainer-arg 'lr_scheduler_kwargs={shape}'."
            )
        if self.learning_rate == 0:
            refuse_unused(self, "new_token_rate", where="with --learning-rate 0")
        if self.warmup_amount > 1 and self.warmup_amount % 1:
            raise UsageError(f"--warmup takes whole steps or a share below 1, not {self.warmup}.")

    @property
    def cache_bytes(self) -> int | None:
        return parse_size(self.cache_size) if self.cache_size else None

    @property
    def trackers(self) -> list[str]:
        return [name for entry in self.report_to for name in entry.split(",") if name != "none"]

    @property
    def warmup_amount(self) -> float:
        return _WARMUP if self.warmup is None else self.warmup


# Examples of lr_scheduler_kwargs, without which cosine_with_restarts never restarts and polynomial is linear.
_SHAPES = {"cosine_with_restarts": '{"num_cycles": 3}', "polynomial": '{"power": 2}'}
_EXCLUSIVE = [
    ("epochs", "max_steps"),
    ("gradient_accumulation", "global_batch"),
    ("deepspeed", "zero"),
    ("deepspeed", "offload"),
    ("from_scratch", "lora_rank"),
    ("resume", "resume_from"),
    ("resume", "overwrite"),
]


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    steps: int
    tokens: int
    global_batch: int
    devices: int
    final: Path | None = None  # None for a dry run.
    eval_loss_before: float | None = None
    eval_loss: float | None = None  # Of the weights in `final`, as is the next.
    eval_bits_per_byte: float | None = None
    helped: bool | None = None  # False if the validation loss ended above its start.
    best_step: int | None = None  # With --keep-best.
    memory_per_device: int | None = None  # In bytes; a dry run's estimate.
    learning_rate: float | None = None
    choices: dict[str, str] = field(default_factory=dict)  # A line for each automatic choice.
    seconds: float | None = None  # A dry run's estimate, as is the next.
    disk: int | None = None  # In bytes, at the peak.
    checkpoint_size: int | None = None  # In bytes; a dry run's estimate.
    offload_ram: int | None = None  # In bytes, over all ranks; a dry run's estimate.
    fits: bool | None = None  # A dry run's verdict, for this machine or the cards of --gpu-memory.
    ways_to_fit: tuple[str, ...] = ()  # If it does not: flags, with what they cost.
