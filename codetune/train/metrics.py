"""The figures of metrics.jsonl."""

import json
import math
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from codetune.models.runs import METRICS
from codetune.train.distributed.hardware import Hardware


@dataclass
class StepTotals:
    """The steps since the last line, over all ranks."""

    started: float = field(default_factory=time.monotonic)  # Moved on by the time of evaluating and saving.
    steps: int = 0
    loss: float = 0.0
    trained: float = 0  # The tokens that the loss is summed over.
    tokens: float = 0
    flops: float = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def add(self, mean_loss: float, trained: float, tokens: float, flops: float) -> None:
        self.steps += 1
        self.loss += mean_loss * trained
        self.trained += trained
        self.tokens += tokens
        self.flops += flops

    def means(self, hardware: Hardware) -> dict[str, float]:
        """Return the loss, the speed and, if the cards' peak FLOP/s is known, the share of it in use ("mfu")."""
        means = {"loss": self.loss / max(self.trained, 1), "tokens_per_second": self.tokens / self.seconds}
        if hardware.card and (peak := hardware.card.peak_flops) and hardware.precision != "fp32":
            means["mfu"] = self.flops / self.seconds / (peak * hardware.devices)
        return means


def peak_memory(device: torch.device) -> int:
    """Return the most bytes held so far: by tensors on a GPU, or by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


class ValidationSums(NamedTuple):
    loss: float
    trained: float  # The tokens that the loss is summed over.
    source_bytes: float


def evaluation_metrics(sums: dict[str, ValidationSums], by_folder: bool) -> dict[str, float]:
    """Return the figures of all folders together. With `by_folder`, add each one's under a name ending in /LABEL."""
    parts: dict[str, ValidationSums] = {}
    if sums:
        columns = zip(*sums.values(), strict=True)
        parts[""] = ValidationSums(*map(math.fsum, columns))
    if by_folder:
        parts |= {f"/{label}": part for label, part in sums.items()}
    metrics = {}
    for suffix, (loss, trained, source_bytes) in parts.items():
        metrics[f"eval_loss{suffix}"] = loss / max(trained, 1)
        metrics[f"eval_bits_per_byte{suffix}"] = loss / math.log(2) / max(source_bytes, 1)
    return metrics


def append_line(out: Path, step: int, metrics: dict[str, float]) -> None:
    line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    with (out / METRICS).open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")
