"""What a run reports when it ends."""

from dataclasses import dataclass, field
from pathlib import Path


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
    offload_ram: int | None = None  # In bytes, over all ranks; a dry run's estimate.
    fits: bool | None = None  # A dry run's verdict, for this machine or the cards of --gpu-memory.
    ways_to_fit: tuple[str, ...] = ()  # If it does not: flags, with what they cost.
