"""The steps, batch sizes and schedule of a run, computed before any weight is loaded."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codetune.options import Interval
from codetune.train.data.inputs import Inputs
from codetune.train.data.order import Order
from codetune.train.distributed.hardware import Hardware
from codetune.train.settings import TrainSettings

_USUAL_EVAL_STEPS = 500
_HASH_DIGITS = 16
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class TrainPlan:
    settings: TrainSettings
    inputs: Inputs
    hardware: Hardware
    order: Order
    steps: int
    batch_size: int
    checkpointing: bool
    learning_rate: float
    choices: dict[str, str]  # For each setting that was chosen automatically, the line that says why.

    @property
    def accumulation(self) -> int:
        return self.order.global_batch // (self.batch_size * self.hardware.devices)

    @property
    def fits_itself(self) -> bool:
        """Tell whether the batch size is left to be found on the GPU."""
        settings = self.settings
        hardware = self.hardware
        is_given = settings.batch_size or settings.gradient_accumulation or hardware.own_deepspeed
        return bool(hardware.memory and not is_given)

    @property
    def windows(self) -> list[int]:
        """Return how many shards of each folder are shuffled together, with 0 for all."""
        windowed = self.order.windowed
        return [
            windowed[number].window if number in windowed else 0 for number in range(len(self.inputs.folders))
        ]

    def is_streamed(self, number: int) -> bool:
        return number in self.order.windowed and self.inputs.folders[number].is_remote

    def batch_sizes(self) -> list[int]:
        """Return the sizes into which a device's share of a step divides, smallest first."""
        rows = self.order.global_batch // self.hardware.devices
        return [size for size in range(1, rows + 1) if rows % size == 0]

    def checkpointing_choices(self) -> list[bool]:
        """Return the values of gradient checkpointing to try, in order. Checkpointing is slower, so it comes last."""
        given = self.settings.gradient_checkpointing
        return [False, True] if given is None else [given]

    @property
    def tokens_per_epoch(self) -> list[float]:
        splits = [folder.manifest.splits["train"] for folder in self.inputs.folders]
        return [
            split.tokens * draws / split.rows for split, draws in zip(splits, self.order.draws, strict=True)
        ]

    @property
    def epochs(self) -> float:
        return self.order.rows_before(self.steps) / sum(self.order.draws)

    @property
    def tokens(self) -> int:
        """Return the run's tokens: exactly for whole epochs without weights, and otherwise the expected number."""
        return round(sum(self.tokens_per_epoch) * self.order.rows_before(self.steps) / sum(self.order.draws))

    @property
    def eval_every(self) -> Interval:
        """Return --eval-every, else the lowest multiple of 500 steps that keeps evaluating to 10% of the time."""
        if self.settings.eval_every:
            return self.settings.eval_every
        rows = sum(folder.manifest.splits["validation"].rows for folder in self.inputs.folders)
        # Evaluating a row costs a third of training on it, so these steps take nine times as long as an evaluation.
        fewest_steps = 3 * rows / self.order.global_batch
        return _USUAL_EVAL_STEPS * max(math.ceil(fewest_steps / _USUAL_EVAL_STEPS), 1)

    @property
    def warmup_steps(self) -> int:
        """Return --warmup in steps. A share of the run is rounded down, since warm-up's first step has rate 0."""
        amount = self.settings.warmup_amount
        return int(amount * (self.steps if amount < 1 else 1))

    def steps_between(self, every: Interval) -> int:
        return self.order.steps_per_epoch if every == "epoch" else int(every)

    def is_due(self, every: Interval, step: int) -> bool:
        return step == self.steps or step % self.steps_between(every) == 0

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same for a checkpoint to be this run's, under the name of the option to check."""
        names = ["cross_document_attention", "from_scratch", "lora_rank", "lora_alpha", "lora_dropout"]
        names += ["new_token_rate", "lr_scheduler", "weight_decay", "seed", "keep_best"]
        config_text = repr(sorted(self.inputs.model.config.items()))
        return {
            "shards": [folder.manifest.fingerprint for folder in self.inputs.folders],
            "weight": list(self.settings.weight),
            "model": self.inputs.model.id,
            "revision": self.inputs.model.revision,
            "base": None if self.inputs.model.revision else _sampled_weights_hash(self.inputs.model.weights),
            "config": hashlib.sha256(config_text.encode()).hexdigest()[:_HASH_DIGITS],
            "trainer_arg": sorted(self.settings.trainer_arg),
            "global_batch": self.order.global_batch,
            "learning_rate": self.learning_rate,
            "warmup": self.settings.warmup_amount,
            "zero": self.hardware.zero,
            "windows": self.windows if self.order.windowed else [],
            "quantize": self.settings.quantize,
            "text_only": True,  # Whether the optimiser leaves out a vision tower.
            "scores_names": False,  # Whether the validation loss counts the names of files.
            "precision": self.hardware.precision,
            **{name: getattr(self.settings, name) for name in names},
        }


def _sampled_weights_hash(model: Path) -> str:
    """Return a hash of samples of the weights, which names a local model wherever it lies."""
    digest = hashlib.sha256()
    for path in sorted([*model.glob("*.safetensors"), *model.glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            for part in range(_SAMPLES_PER_FILE):
                file.seek(path.stat().st_size * part // _SAMPLES_PER_FILE)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:_HASH_DIGITS]
