"""DeepSpeed: its configuration, its start, and the check that it really runs."""

import copy
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError, UsageError, first_line
from codetune.train import compat
from codetune.train.arguments import extra_arguments
from codetune.train.plan import TrainPlan

log = logging.getLogger(__name__)

_NEVER = 2**62  # As a number of steps.
_FROM_THE_FLAGS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def deepspeed_config(plan: TrainPlan, universal: bool) -> dict[str, Any]:
    """Return DeepSpeed's config. It has no optimizer or scheduler, which would override the Trainer's.

    With `universal`, DeepSpeed resumes from the copy that `convert_to_universal` makes.
    """
    hardware = plan.hardware
    settings = plan.settings
    config: dict[str, Any] = {"zero_optimization": {"stage": hardware.zero}}
    if hardware.own_deepspeed is not None:
        config = _checked(copy.deepcopy(hardware.own_deepspeed), plan)
    zero = config.setdefault("zero_optimization", {"stage": 0})
    if settings.offload:
        kinds = ["offload_optimizer", "offload_param"] if hardware.zero == 3 else ["offload_optimizer"]
        zero |= {kind: {"device": "cpu", "pin_memory": hardware.gpu} for kind in kinds}
    if hardware.zero == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # Or a checkpoint holds no weights.
    if not hardware.gpu:
        zero.setdefault("reduce_bucket_size", 2**24)  # The default takes 2 GB a rank, to no gain on CPUs.
        config.setdefault("zero_force_ds_cpu_optimizer", False)
    optimizer = str(extra_arguments(settings.trainer_arg).get("optim", "adamw_torch"))
    if not optimizer.startswith("adamw_torch"):
        config["zero_force_ds_cpu_optimizer"] = False  # Or accelerate would put CPU Adam in its place.
    if universal:
        config.setdefault("checkpoint", {})["load_universal"] = True
    for name in ("bf16", "fp16"):
        config.setdefault(name, {})["enabled"] = hardware.precision == name
    config["fp16"].setdefault("initial_scale_power", 12)  # The loss scale starts at 2**12.
    config.setdefault("timers", {"throughput": {"enabled": False}})  # It waits for the device at each batch.
    left_to_the_trainer = dict.fromkeys([*_FROM_THE_FLAGS, "gradient_clipping"], "auto")
    return left_to_the_trainer | {"steps_per_print": _NEVER} | config


def _checked(config: dict[str, Any], plan: TrainPlan) -> dict[str, Any]:
    """Return the user's own config, and refuse one that contradicts the flags."""
    file = plan.settings.deepspeed
    precision = plan.hardware.precision
    flags_of_block = {"optimizer": "--learning-rate and --weight-decay", "scheduler": "--lr-scheduler"}
    for key, flags in flags_of_block.items():
        if key in config:
            raise UsageError(f'{file} has a block "{key}", which would override {flags}. Remove the block.')
    wanted = (plan.order.global_batch, plan.batch_size, plan.accumulation)
    for key, value in zip(_FROM_THE_FLAGS, wanted, strict=True):
        if config.get(key, "auto") not in ("auto", value):
            raise UsageError(
                f'{file} sets {key} to {config[key]}, and the flags make it {value}. Set it to "auto".'
            )
    if not plan.hardware.zero and precision != "fp32":
        # At stage 0 DeepSpeed unscales an fp16 loss that nothing scaled, and gives no access to its fp32 weights,
        # which are needed to train new tokens.
        raise UsageError(f"{file} has no ZeRO stage, which {precision} needs. Set the stage to 1 or more.")
    for name in ("bf16", "fp16"):
        if config.get(name, {}).get("enabled", "auto") not in ("auto", precision == name):
            raise UsageError(f'{file} sets {name} against --precision {precision}. Set "enabled" to "auto".')
    return config


def start_deepspeed(config: dict[str, Any], gpu: bool) -> None:
    """Import DeepSpeed, check `config`, and on CPUs connect the ranks. Call this before making TrainingArguments.

    If offload would use DeepSpeed's CPU Adam and that does not compile, it is turned off in `config`.
    """
    if importlib.util.find_spec("deepspeed") is None:
        raise CodetuneError("DeepSpeed is not installed. Install it, or pass --zero 0.")
    os.environ.pop("ACCELERATE_USE_CPU", None)  # It would turn ZeRO into plain DDP without a word.
    import deepspeed

    for name in ("DeepSpeed", "accelerate"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch|deepspeed")
    stated = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
    try:
        deepspeed.runtime.zero.config.DeepSpeedZeroConfig(**stated)  # Built only to validate the values.
    except ValueError as error:
        raise UsageError(
            f"DeepSpeed refuses zero_optimization ({first_line(error)}). Check --deepspeed."
        ) from error
    offload = config["zero_optimization"].get("offload_optimizer", {}).get("device")
    if offload == "cpu" and config.get("zero_force_ds_cpu_optimizer", True):
        config["zero_force_ds_cpu_optimizer"] = _has_cpu_adam()
    if not gpu:
        compat.skip_shared_memory_build()
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def _has_cpu_adam() -> bool:
    """Try to load DeepSpeed's CPU Adam, compiling it if need be, and tell whether that worked."""
    from deepspeed.ops.op_builder import CPUAdamBuilder

    log.info("Loading DeepSpeed's optimiser for offload. The first time, it compiles for a minute or two.")
    # It needs ninja, also in a virtual environment that is not active.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    try:
        CPUAdamBuilder().load(verbose=False)
    except Exception as error:  # A compiler is missing, or CUDA's version is not torch's.
        log.warning("It does not compile (%s), so torch's slower AdamW is used.", first_line(error))
        return False
    return True


def check_engine(wrapped: Any, stage: int) -> None:
    """Refuse to go on unless the wrapped model is a DeepSpeed engine at this ZeRO stage."""
    import deepspeed

    running = wrapped.zero_optimization_stage() if isinstance(wrapped, deepspeed.DeepSpeedEngine) else None
    if running != stage:
        found = "no DeepSpeed engine" if running is None else f"stage {int(running)}"
        raise CodetuneError(
            f"ZeRO-{stage} was asked for, but {found} started. Unset any ACCELERATE_* variables, or pass --zero 0."
        )


def convert_to_universal(checkpoint: Path) -> None:
    """Add a copy of the optimiser's state that any number of ranks can load."""
    tag = (checkpoint / "latest").read_text().strip()
    target = checkpoint / f"{tag}_universal"
    pointer = checkpoint / "latest_universal"
    if pointer.exists() and pointer.read_text() == target.name:
        return
    shutil.rmtree(target, ignore_errors=True)
    command = [sys.executable, "-P", "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    folders = ["--input_folder", str(checkpoint / tag), "--output_folder", str(target)]
    done = subprocess.run([*command, *folders], capture_output=True, text=True, check=False)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise CodetuneError(
            f"{checkpoint} could not be converted for another number of devices "
            f"({last_line}). Resume it on as many devices as it had."
        )
