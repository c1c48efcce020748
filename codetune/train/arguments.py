"""The Trainer's arguments, from our flags and from --trainer-arg."""

import dataclasses
import difflib
import fnmatch
import json
from typing import Any

from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from codetune.errors import UsageError, first_line
from codetune.train import compat
from codetune.train.plan import TrainPlan

_OWN_TRACKERS = ("mlflow", "tensorboard")  # See tracking.py.
# Fields that cannot act as the Trainer documents them, and the flag that takes their place, if one does.
_TAKEN = {
    "output_dir": "--out",
    "per_device_*_batch_size auto_find_batch_size": "--batch-size",
    "num_train_epochs max_steps": "--epochs or --max-steps",
    "learning_rate": "--learning-rate",
    "lr_scheduler_type": "--lr-scheduler",
    "warmup_steps": "--warmup",
    "weight_decay": "--weight-decay",
    "gradient_accumulation_steps": "--gradient-accumulation",
    "bf16* fp16*": "--precision",
    "*_checkpointing": "--gradient-checkpointing",
    "torch_compile*": "--compile",
    "logging_*": "--log-every",
    "eval_* do_eval": "--eval-every",
    "save_total_limit": "--keep-checkpoints",
    "save_* enable_jit_checkpoint": "--save-every",
    "load_best_model_at_end metric_for_best_model greater_is_better": "--keep-best",
    "resume_from_checkpoint ignore_data_skip": "--resume",
    "report_to": "--report-to",
    "run_name": "--run-name",
    "seed data_seed": "--seed",
    "deepspeed fsdp* parallelism_config": "--zero or --deepspeed",
    "use_cpu local_rank": "--devices",
    "dataloader_* remove_unused_columns label_* train_sampling_strategy length_column_name do_* use_cache": None,
    "average_tokens_across_devices prediction_loss_only include_* batch_eval_metrics disable_tqdm": None,
    "accelerator_config": None,
}


def extra_arguments(pairs: tuple[str, ...]) -> dict[str, Any]:
    """Parse the KEY=VALUE pairs of --trainer-arg. A value is read as JSON, or kept as text if it is not JSON."""
    fields = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
    extra = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or key not in fields:
            close = difflib.get_close_matches(key, fields, n=1)
            hint = f" Did you mean {close[0]}=...?" if close else ""
            raise UsageError(
                f"--trainer-arg takes KEY=VALUE for a field of TrainingArguments, not {pair!r}.{hint}"
            )
        _refuse_if_taken(key)
        try:
            extra[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            extra[key] = text
        if isinstance(fields[key], int | float) and not isinstance(extra[key], int | float):
            raise UsageError(f"--trainer-arg {key} takes a value such as {fields[key]}, not {text!r}.")
    return extra


def _refuse_if_taken(key: str) -> None:
    """Refuse a field of TrainingArguments that codetune sets itself or would ignore."""
    if key == "push_to_hub" or key.startswith("hub_"):
        raise UsageError(
            f"Training publishes nothing, so --trainer-arg {key} cannot act. Afterwards, `hf upload` final/."
        )
    for patterns, instead in _TAKEN.items():
        if any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns.split()):
            cure = f"Use {instead}." if instead else "Leave it out."
            raise UsageError(f"--trainer-arg {key} cannot act in codetune's training. {cure}")


def check_trackers(wanted: list[str]) -> None:
    if missing := [name for name in wanted if name not in get_available_reporting_integrations()]:
        raise UsageError(
            f"--report-to {missing[0]} is unknown or not installed. Check the name, or install it."
        )


def training_arguments(plan: TrainPlan, deepspeed: dict[str, Any] | None) -> TrainingArguments:
    """Translate the plan for the Trainer. --trainer-arg may override `defaults`, but none of the named arguments."""
    settings = plan.settings
    hardware = plan.hardware
    if plan.fits_itself:
        # The batch size is found only after the Trainer has counted the run's batches. A size of 1 gives the highest
        # count, which is a multiple of the count for any other size.
        plan = dataclasses.replace(plan, batch_size=1)
    schedule_shapes = {
        "cosine_with_min_lr": {"min_lr_rate": 0.1},
        "warmup_stable_decay": {"num_decay_steps": plan.steps // 5},
    }
    defaults: dict[str, Any] = {
        "ddp_find_unused_parameters": False,
        "ddp_timeout": 7200,  # One rank may verify terabytes while the others wait.
        "activation_checkpointing_kwargs": {"use_reentrant": False},
        "lr_scheduler_kwargs": schedule_shapes.get(settings.lr_scheduler, {}),
    }
    if deepspeed and deepspeed["gradient_clipping"] != "auto":
        defaults["max_grad_norm"] = deepspeed["gradient_clipping"]
    try:
        arguments = TrainingArguments(
            output_dir=str(settings.out),
            per_device_train_batch_size=plan.batch_size,
            gradient_accumulation_steps=plan.accumulation,
            max_steps=plan.steps,
            num_train_epochs=plan.epochs,  # The steps overrule it, but trackers show it.
            learning_rate=plan.learning_rate,
            lr_scheduler_type=settings.lr_scheduler,
            warmup_steps=plan.warmup_steps,
            weight_decay=settings.weight_decay,
            seed=settings.seed,
            bf16=hardware.precision == "bf16",
            fp16=hardware.precision == "fp16",
            use_cpu=not hardware.gpu,
            deepspeed=deepspeed,
            activation_checkpointing=plan.checkpointing,
            report_to=[name for name in settings.trackers if name not in _OWN_TRACKERS],
            run_name=settings.run_name,
            # ShardTrainer checks every step, and decides itself when to log, evaluate and save.
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            disable_tqdm=True,
            ignore_data_skip=True,  # The batches start at the resumed step by themselves.
            use_cache=True,  # For the saved config; each batch turns it off.
            **defaults | extra_arguments(settings.trainer_arg),
        )
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The Trainer refuses its arguments ({first_line(error)}). Check --trainer-arg."
        ) from error
    compat.use_one_gpu(arguments)
    return arguments
