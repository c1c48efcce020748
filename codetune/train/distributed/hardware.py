"""The devices, precision and ZeRO stage of a run, from the flags and the machine."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from codetune.errors import CodetuneError, UsageError
from codetune.models.loading import free_memory, has_native_bf16
from codetune.train.distributed import gpus
from codetune.train.settings import TrainSettings
from codetune.units import counted, parse_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    devices: int
    gpu: bool
    card: gpus.Card | None  # Decides the kernels, as `gpu` decides the device.
    precision: str
    zero: int
    own_deepspeed: dict[str, Any] | None  # The content of --deepspeed.
    memory: int | None = None  # Of one GPU, in bytes.

    @property
    def uses_deepspeed(self) -> bool:
        return self.zero > 0 or self.own_deepspeed is not None

    @property
    def dtype(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision, torch.float32)

    def describe(self) -> str:
        kind = "GPU" if self.gpu else "CPU rank"
        engine = f", ZeRO-{self.zero}" if self.uses_deepspeed else ""
        return f"{counted(self.devices, kind)}, {self.precision}{engine}"


def find_hardware(settings: TrainSettings, launched_ranks: int | None, resumed: dict[str, Any]) -> Hardware:
    """Choose the devices, ZeRO stage and precision, for this machine or for the cards that --gpu-memory describes.

    `launched_ranks` is None unless a launcher started the ranks. `resumed` has the settings of a resumed run, if any.
    """
    resumed_zero = resumed.get("zero")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if settings.gpu_memory:
        gpu_count = settings.devices or 1
    has_gpu = gpu_count > 0
    devices = _devices(settings, launched_ranks, gpu_count, resumed)
    deepspeed = _read_deepspeed_file(settings)
    if deepspeed is not None:
        zero = deepspeed.get("zero_optimization", {}).get("stage", 0)
    elif settings.zero is not None:
        zero = settings.zero
    elif resumed_zero is not None:  # Only the stage that wrote a checkpoint can read it.
        zero = resumed_zero
    else:
        zero = 2 if has_gpu and (devices > 1 or settings.offload) else 0
    deepspeed_on_gpus = has_gpu and (zero or deepspeed is not None)
    if deepspeed_on_gpus and launched_ranks and int(os.environ["LOCAL_RANK"]) >= gpu_count:
        raise UsageError(
            f"Local rank {os.environ['LOCAL_RANK']} sees only {gpu_count} GPUs, and DeepSpeed needs all of its node's. "
            "Start one rank for each; under Slurm, ask with --gpus-per-node, not --gpus-per-task."
        )
    if settings.offload and not zero:
        if resumed_zero == 0:
            raise UsageError(
                "--offload needs DeepSpeed, and the run to resume was made without. Leave it out."
            )
        raise UsageError("--offload needs DeepSpeed. Pass --zero 1, 2 or 3 with it.")
    if zero == 3 and settings.quantize != "none":
        raise UsageError("ZeRO-3 cannot share out 4-bit weights. Pass --zero 2, or leave out --quantize.")
    if settings.gpu_memory:
        precision = "bf16" if settings.precision == "auto" else settings.precision
        size = parse_size(settings.gpu_memory)
        return Hardware(
            devices, gpu=True, card=None, precision=precision, zero=zero, own_deepspeed=deepspeed, memory=size
        )
    card, memory = _card_and_memory(settings, has_gpu)
    return Hardware(devices, has_gpu, card, _precision(settings, has_gpu), zero, deepspeed, memory)


def _card_and_memory(settings: TrainSettings, has_gpu: bool) -> tuple[gpus.Card | None, int | None]:
    """Return this rank's card and its memory, or None for both on a CPU. Refuse a card that torch cannot use.

    A dry run only warns of such a card, and for a usable one counts only the memory that is free.
    """
    card = gpus.find_card()
    if problem := gpus.why_unusable(card):
        if not settings.dry_run:
            raise CodetuneError(
                f"{problem}. To train on the CPU, set CUDA_VISIBLE_DEVICES to an empty value."
            )
        log.warning("%s.", problem)
    elif has_gpu and settings.dry_run:
        return card, free_memory(0)
    return card, card.memory if card else None


def _devices(
    settings: TrainSettings, launched_ranks: int | None, gpu_count: int, resumed: dict[str, Any]
) -> int:
    """Return the number of ranks: the launcher's, else --devices, else one for each GPU or one for the CPU."""
    if launched_ranks:
        if settings.devices not in (None, launched_ranks):
            raise UsageError(
                f"--devices is {settings.devices}, but the launcher started {launched_ranks}. Leave it out."
            )
        return launched_ranks
    if settings.devices:
        if gpu_count and settings.devices > gpu_count:
            raise UsageError(
                f"--devices is {settings.devices}, but this machine shows {gpu_count} GPUs. Lower it."
            )
        return settings.devices
    available = max(gpu_count, 1)
    if resumed:  # Its rows in a step must divide evenly among the devices.
        return max(number for number in range(1, available + 1) if resumed["global_batch"] % number == 0)
    return available


def ram_bytes() -> int:
    """Return the machine's memory, or its container's limit if that is lower."""
    ram: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        ram = min(ram, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return ram


def _precision(settings: TrainSettings, gpu: bool) -> str:
    """Return --precision, checked against the hardware. auto is bf16 where native, else fp16 on a GPU, else fp32."""
    if settings.precision == "auto":
        if has_native_bf16(gpu):
            return "bf16"
        return "fp16" if gpu else "fp32"
    if settings.precision == "fp16" and not gpu:
        raise UsageError("--precision fp16 needs a GPU, and none is in sight. Pass --precision auto.")
    if settings.precision == "bf16" and not has_native_bf16(gpu):
        log.warning("This hardware has no native bf16, so it will be slow. --precision auto is faster here.")
    return settings.precision


def _read_deepspeed_file(settings: TrainSettings) -> dict[str, Any] | None:
    if settings.deepspeed is None:
        return None
    try:
        config = dict(json.loads(settings.deepspeed.read_bytes()))
        if config.get("zero_optimization", {}).get("stage", 0) not in range(4):
            raise ValueError("zero_optimization.stage must be 0, 1, 2 or 3")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise CodetuneError(
            f"{settings.deepspeed} is no DeepSpeed config ({error}). Check --deepspeed."
        ) from error
    return config
