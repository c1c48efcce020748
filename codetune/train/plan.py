"""The steps, batch sizes and schedule of a run, computed before any weight is loaded."""

import hashlib
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codetune.errors import UsageError
from codetune.options import Interval
from codetune.train.data.inputs import Inputs
from codetune.train.data.order import Order, draws_per_epoch
from codetune.train.distributed.hardware import Hardware
from codetune.train.settings import DEFAULT_ACCUMULATION, TrainSettings
from codetune.units import counted

log = logging.getLogger(__name__)

_FEW_STEPS = 20


@dataclass(frozen=True)
class TrainPlan:
    settings: TrainSettings
    inputs: Inputs
    hardware: Hardware
    order: Order
    steps: int
    batch_size: int
    checkpointing: bool

    @property
    def accumulation(self) -> int:
        return self.order.global_batch // (self.batch_size * self.hardware.devices)

    @property
    def fits_itself(self) -> bool:
        """Whether the batch size is left to be found on the GPU."""
        settings, hardware = self.settings, self.hardware
        is_chosen = (
            settings.was_given("batch_size") or settings.gradient_accumulation or hardware.own_deepspeed
        )
        return bool(hardware.memory and settings.auto and not is_chosen)

    @property
    def tokens_per_epoch(self) -> list[float]:
        splits = [folder.manifest.splits["train"] for folder in self.inputs.folders]
        return [
            split.tokens * draws / split.rows for split, draws in zip(splits, self.order.draws, strict=True)
        ]

    @property
    def tokens(self) -> int:
        """Exact for whole epochs without weights; otherwise the expected number."""
        return round(sum(self.tokens_per_epoch) * self.order.rows_before(self.steps) / sum(self.order.draws))

    @property
    def eval_every(self) -> Interval:
        """By default rare enough to take a tenth of the time at most, a row costing a third of a trained one."""
        rows = sum(folder.manifest.splits["validation"].rows for folder in self.inputs.folders)
        return self.settings.eval_every or 500 * max(math.ceil(3 * rows / self.order.global_batch / 500), 1)

    @property
    def warmup_steps(self) -> int:
        """A share is rounded down, because a warm-up's first step has a rate of 0 and a short run may have no other."""
        amount = self.settings.warmup_amount
        return int(amount * (self.steps if amount < 1 else 1))

    def is_due(self, every: Interval, step: int) -> bool:
        return (
            step == self.steps or step % (self.order.steps_per_epoch if every == "epoch" else int(every)) == 0
        )

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint to be this run's, under the name of the option to check."""
        names = ["cross_document_attention", "from_scratch", "lora_rank", "lora_alpha", "lora_dropout"]
        names += ["new_token_rate", "lr_scheduler", "weight_decay", "seed", "keep_best"]
        return {
            "shards": [folder.manifest.fingerprint for folder in self.inputs.folders],
            "weight": list(self.settings.weight),
            "model": self.inputs.model.id,
            "revision": self.inputs.model.revision,
            "base": None if self.inputs.model.revision else _sampled_weights_hash(self.inputs.model.weights),
            "config": hashlib.sha256(repr(sorted(self.inputs.model.config.items())).encode()).hexdigest()[
                :16
            ],
            "trainer_arg": sorted(self.settings.trainer_arg),
            "global_batch": self.order.global_batch,
            "learning_rate": self.settings.peak_learning_rate,
            "warmup": self.settings.warmup_amount,
            "zero": self.hardware.zero,
            "quantize": self.settings.quantize,
            "text_only": True,  # Older runs also had a vision tower's weights in their optimiser.
            "precision": self.hardware.precision,
            **{name: getattr(self.settings, name) for name in names},
        }


def _sampled_weights_hash(model: Path) -> str:
    """A hash of samples of the weights, which names a local model wherever it lies."""
    digest = hashlib.sha256()
    for path in sorted([*model.glob("*.safetensors"), *model.glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def make_plan(
    settings: TrainSettings, inputs: Inputs, hardware: Hardware, resumed_batch: int | None
) -> TrainPlan:
    """A resumed run keeps its global batch unless told otherwise, so that the devices may change."""
    at_once = settings.batch_size * hardware.devices
    asked = settings.global_batch or at_once * (settings.gradient_accumulation or 0)
    global_batch = asked or resumed_batch or at_once * DEFAULT_ACCUMULATION
    batch_size = settings.batch_size
    if global_batch % at_once and not settings.was_given("batch_size"):
        batch_size, at_once = 1, hardware.devices
    if global_batch % at_once:
        raise UsageError(
            f"A global batch of {global_batch} rows cannot be made of {batch_size} rows on each of "
            f"{hardware.devices} devices. Change --batch-size, or make --global-batch a multiple of {at_once}."
        )
    splits = [folder.manifest.splits["train"] for folder in inputs.folders]
    rows = [split.rows for split in splits]
    draws = draws_per_epoch(rows, [split.tokens for split in splits], settings.weight)
    order = Order(rows, draws, global_batch, settings.seed)
    steps = settings.max_steps or math.ceil((settings.epochs or 1) * order.steps_per_epoch)
    if settings.warmup_amount >= steps == 1:
        raise UsageError("--warmup would take the run's only step, at a rate of 0. Leave it out.")
    if settings.warmup_amount >= steps:
        log.warning("The run ends after %d steps, before its --warmup does.", steps)
    return TrainPlan(settings, inputs, hardware, order, steps, batch_size, settings.gradient_checkpointing)


def announce(plan: TrainPlan) -> None:
    settings, hardware, total = plan.settings, plan.hardware, sum(plan.tokens_per_epoch)
    epochs = plan.order.rows_before(plan.steps) / sum(plan.order.draws)
    log.info(
        f"Training {plan.inputs.model.id} on about {plan.tokens:,} tokens "
        f"in {counted(plan.steps, 'step')}, {epochs:.3g}x the data."
    )
    parts = (
        "in batches that fit"
        if plan.fits_itself
        else f"as {plan.batch_size} x {plan.accumulation} accumulated"
    )
    log.info(
        f"Global batch: {counted(plan.order.global_batch, 'row')} of up to {plan.inputs.seq_length:,} tokens, "
        f"{parts} on {hardware.describe()}."
    )
    if settings.dry_run and plan.steps < _FEW_STEPS and not settings.max_steps:
        log.warning(
            "A model learns little in %s. Lower --global-batch, or raise --epochs.",
            counted(plan.steps, "step"),
        )
    if len(plan.inputs.folders) > 1:
        shares = zip(plan.inputs.folders, plan.tokens_per_epoch, strict=True)
        log.info("Mix: %s.", ", ".join(f"{folder.label} {tokens / total:.1%}" for folder, tokens in shares))
