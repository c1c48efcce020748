"""--dry-run: the time, memory and disk that a run will take, from the model's shape. No weight is loaded."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from codetune.train.distributed import speeds
from codetune.train.distributed.hardware import ram_bytes
from codetune.train.model.advice import estimate_fit
from codetune.train.model.build import is_quantized
from codetune.train.model.flops import Flops, expected_speed
from codetune.train.model.memory import ModelShape, Setup, empty_model
from codetune.train.plan import TrainPlan
from codetune.units import size_text

# These two are checked against runs of SmolLM2-135M on a CPU; see docs/benchmarks.md.
_BYTES_OF_LIBRARIES = 0.75e9
_FRAGMENTATION = 1.1
_FP32_BYTES = 4
_HALF_BYTES = 2
_OFFLOADED_WEIGHTS_A_SECOND = 1e9  # Assumed, not measured: to RAM, through Adam on the CPU, and back.


@dataclass(frozen=True)
class Needs:
    seconds: float
    memory: int  # Bytes on each device.
    offload_ram: int
    disk: int  # Bytes in --out, at the peak.
    checkpoint_size: int
    fits: bool
    ways_to_fit: tuple[str, ...]


def estimate(plan: TrainPlan) -> Needs:
    """Return what a run needs, whether its devices, RAM and disk suffice, and advice for each that does not."""
    shape = ModelShape.of(plan)
    verdict = estimate_fit(plan)
    memory = verdict.memory
    fits = verdict.fits
    ways = list(verdict.ways)
    if not plan.hardware.gpu:
        memory = int(_BYTES_OF_LIBRARIES + _FRAGMENTATION * memory)
        fits = memory * plan.hardware.devices <= ram_bytes()
        if not fits:
            ways.append(
                f"This machine has {size_text(ram_bytes())} of RAM. Try --lora-rank 16, or a smaller --model."
            )

    offload_ram = shape.host_bytes(verdict.setup)
    is_for_this_machine = not plan.settings.gpu_memory
    if offload_ram > ram_bytes() and is_for_this_machine:
        fits = False
        ways.append(
            f"This machine has {size_text(ram_bytes())} of RAM. Try --lora-rank 16 in the place of --offload."
        )

    disk = disk_needed(plan, shape)
    # A resumed run has written part of `disk` already, so the free space says too little.
    if is_for_this_machine and not plan.settings.resume and disk > (free := free_disk(plan.settings.out)):
        fits = False
        ways.append(f"The disk has {size_text(free)} free. Try --keep-checkpoints 1, or another --out.")
    seconds = _seconds(plan, verdict.setup.checkpointing)
    if offload_ram:
        seconds += plan.steps * shape.trained(verdict.setup) / _OFFLOADED_WEIGHTS_A_SECOND
    checkpoint_size = _checkpoint_size(plan, shape)
    return Needs(
        seconds, memory, offload_ram, disk, checkpoint_size, fits=bool(fits), ways_to_fit=tuple(ways)
    )


def _seconds(plan: TrainPlan, checkpointing: bool) -> float:
    """Estimate the time of all steps and evaluations from their floating-point operations."""
    model = empty_model(plan)
    length = plan.inputs.seq_length
    # Flops counts forward plus backward, and with all weights frozen the two cost the same.
    model.requires_grad_(False)
    forward = Flops.of(model).for_each_token(length) / 2
    model.requires_grad_(not plan.settings.lora_rank)
    training = Flops.of(model).for_each_token(length)
    if checkpointing:
        training += forward
    held_out = sum(folder.manifest.splits["validation"].tokens for folder in plan.inputs.folders)
    evaluations = 1 + math.ceil(plan.steps / plan.steps_between(plan.eval_every))
    hardware = plan.hardware
    speed = expected_speed(hardware) if plan.settings.gpu_memory else speeds.training_speed(hardware)
    return (training * plan.tokens + forward * held_out * evaluations) / speed


def _checkpoint_size(plan: TrainPlan, shape: ModelShape) -> int:
    """A checkpoint has the weights in fp32 and Adam's two moments. DeepSpeed adds two copies in the run's precision."""
    setup = Setup.of(plan)
    bytes_per_weight = 3 * _FP32_BYTES + (2 * setup.width if setup.zero else 0)
    return shape.trained(setup) * bytes_per_weight


def disk_needed(plan: TrainPlan, shape: ModelShape) -> int:
    """Return the peak bytes in --out: while a checkpoint is written beside the kept ones, or while final/ is."""
    settings = plan.settings
    setup = Setup.of(plan)
    checkpoint = _checkpoint_size(plan, shape)
    saves = math.ceil(plan.steps / plan.steps_between(settings.save_every))
    kept = settings.keep_checkpoints + 1 if settings.keep_best else settings.keep_checkpoints
    if settings.lora_rank:  # While the adapter is merged, the model is on disk twice.
        final = 2 * shape.parameters * (_HALF_BYTES if is_quantized(settings, plan.inputs) else _FP32_BYTES)
    else:
        bytes_per_weight = setup.width if setup.zero else _FP32_BYTES  # ZeRO saves in the run's precision.
        final = shape.parameters * bytes_per_weight
    while_saving = min(saves, kept + 1) * checkpoint
    at_the_end = min(saves, kept) * checkpoint + final
    return max(while_saving, at_the_end)


def free_disk(out: Path) -> int:
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    return shutil.disk_usage(existing).free
