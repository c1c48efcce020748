"""Decides where the ranks run: in a launcher's processes, in this one, or in ones that we start."""

import logging
import os

from codetune.errors import CodetuneError
from codetune.progress import OnProgress, ignore_progress
from codetune.train.checkpoints import earlier_identity
from codetune.train.data.inputs import open_inputs
from codetune.train.distributed.ranks import run_ranks
from codetune.train.settings import TrainResult, TrainSettings

_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}


def launch(settings: TrainSettings, on_progress: OnProgress) -> TrainResult:
    """Train in this process, or start one process for each device, each of which calls this function again."""
    launched_ranks = _launched_ranks()
    if not is_first_rank():
        logging.getLogger("codetune").setLevel(logging.ERROR)
        on_progress = ignore_progress
    inputs = open_inputs(settings)  # Before torch is imported, so that a mistake is told at once.

    import torch

    from codetune.train.distributed.hardware import find_hardware

    hardware = find_hardware(settings, launched_ranks, earlier_identity(settings))
    if not hardware.gpu:  # accelerate imports DeepSpeed in any run, which would then warn of this on stdout.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    is_plain = hardware.devices == 1 and not hardware.uses_deepspeed
    runs_here = launched_ranks or is_plain or settings.dry_run
    if not runs_here:
        return run_ranks(settings, hardware.devices, on_progress)

    from codetune.train.pipeline import run

    result = run(settings, inputs, hardware, on_progress)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return result


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def _launched_ranks() -> int | None:
    """Return how many ranks a launcher started, if one did. Under srun, also set the variables that torch reads."""
    if "LOCAL_RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        if "MASTER_ADDR" not in os.environ:
            raise CodetuneError(
                "Under srun the ranks need MASTER_ADDR. Export the name of the job's first node."
            )
        os.environ.update({name: os.environ[slurm_name] for name, slurm_name in _SLURM.items()})
        os.environ.setdefault("MASTER_PORT", "29500")
    return int(os.environ["WORLD_SIZE"]) if {"LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys() else None
