"""Turns what the user said into the plan of a run, once, and makes the automatic choices.

A setting comes from the user, else from the run that is resumed, else from a rule in this file. The batch size,
gradient checkpointing and compiling do not change the result, and are chosen by trial on the device, in step/.
"""

import logging
import math

from codetune.errors import UsageError
from codetune.models.runs import RunState
from codetune.options import choice_line
from codetune.train.data.inputs import Inputs
from codetune.train.data.order import Order, draws_per_epoch
from codetune.train.data.shuffles import WindowedShuffle
from codetune.train.data.windows import choose_windows
from codetune.train.distributed.hardware import Hardware
from codetune.train.plan import TrainPlan
from codetune.train.settings import TrainSettings
from codetune.units import counted

log = logging.getLogger(__name__)

_BATCH_SIZE = 2  # Where no GPU shows what fits.
_ACCUMULATION = 8
_LORA_RATE = 2e-4
# These follow from the runs on small repositories in docs/benchmarks.md.
_WANTED_STEPS = 100
_FEWEST_ROWS = 40
_MOST_EPOCHS = 3
_MEASURED_RATE = 3e-5  # For one row in a step.
_MEASURED_WIDTH = 576
_HIGHEST_RATE = 5e-5
_ASSUMED_WIDTH = 2048
_MOST_ROWS_THAT_RAISE_THE_RATE = 16
_MOST_DEVICES_SUGGESTED = 64


def resolve(
    settings: TrainSettings, inputs: Inputs, hardware: Hardware, resumed: RunState | None
) -> TrainPlan:
    """Return the run's plan. Each value comes from the flags, else from `resumed`, else from a `_choose_` rule."""
    splits = [folder.manifest.splits["train"] for folder in inputs.folders]
    rows = [split.rows for split in splits]
    draws = draws_per_epoch(rows, [split.tokens for split in splits], settings.weight)
    choices: dict[str, str] = {}

    global_batch = _given_global_batch(settings, hardware)
    if global_batch is None and resumed:
        global_batch = resumed.identity["global_batch"]
    if global_batch is None:
        global_batch, choices["global_batch"] = _choose_global_batch(settings, hardware, sum(draws))
    if resumed and not settings.global_batch:
        _check_devices_can_share(global_batch, hardware.devices)

    if resumed:
        windows = resumed.identity["windows"]
    else:
        windows = choose_windows(inputs.folders, settings.cache_bytes)
    order = Order(rows, draws, global_batch, settings.seed, _shuffles(inputs, windows, settings.seed))
    if order.windowed:
        choice = f"Rows are shuffled among {counted(max(windows), 'shard')} at a time"
        choices["cache_size"] = choice_line(
            choice, "the remote shards do not fit in the cache", "--cache-size"
        )

    steps = _given_steps(settings, order, resumed)
    if steps is None:
        steps, choices["epochs"] = _choose_steps(order)
    _check_warmup(settings, steps)

    learning_rate = settings.learning_rate
    if learning_rate is None and resumed:
        learning_rate = resumed.identity["learning_rate"]
    if learning_rate is None:
        learning_rate, choices["learning_rate"] = _choose_learning_rate(settings, inputs, global_batch)

    if resumed:
        choices = dict(resumed.choices)
        if steps != resumed.steps:
            choices.pop("epochs", None)
    return TrainPlan(
        settings=settings,
        inputs=inputs,
        hardware=hardware,
        order=order,
        steps=steps,
        batch_size=_batch_size(settings, hardware, global_batch),
        checkpointing=bool(settings.gradient_checkpointing),
        learning_rate=learning_rate,
        choices=choices,
    )


def _check_devices_can_share(global_batch: int, devices: int) -> None:
    if global_batch % devices:
        candidates = range(1, _MOST_DEVICES_SUGGESTED + 1)
        counts = ", ".join(str(count) for count in candidates if global_batch % count == 0)
        raise UsageError(
            f"The run has {counted(global_batch, 'row')} in a step, which {devices} devices cannot share. "
            f"Resume it with one of these as --devices: {counts}."
        )


def _given_steps(settings: TrainSettings, order: Order, resumed: RunState | None) -> int | None:
    """Return the run's length from the flags, else from the resumed run, else None."""
    if settings.max_steps:
        steps = settings.max_steps
    elif settings.epochs:
        steps = math.ceil(settings.epochs * order.steps_per_epoch)
    else:
        return resumed.steps if resumed else None
    # A run of this length that --time ended early is finished: the steps that it skipped are not made up for.
    if resumed and resumed.step == resumed.steps == steps - resumed.skipped_steps:
        return resumed.steps
    return steps


def _shuffles(inputs: Inputs, windows: list[int], seed: int) -> dict[int, WindowedShuffle]:
    """Return a shuffle for each streamed folder, by the folder's number.

    `windows` has how many shards of each folder are shuffled together, or 0 if it is not streamed. It may be empty.
    """
    shuffles = {}
    for number, (folder, window) in enumerate(zip(inputs.folders, windows, strict=False)):
        if window:
            shard_rows = [shard.rows for shard in folder.manifest.splits["train"].shards]
            shuffles[number] = WindowedShuffle(shard_rows, window, f"{seed} folder {number}")
    return shuffles


def _given_global_batch(settings: TrainSettings, hardware: Hardware) -> int | None:
    if settings.gradient_accumulation:
        return (settings.batch_size or _BATCH_SIZE) * hardware.devices * settings.gradient_accumulation
    return settings.global_batch


def _choose_global_batch(settings: TrainSettings, hardware: Hardware, rows: int) -> tuple[int, str]:
    """Return the rows in a step, and a line that says why.

    `rows` is the size of an epoch. The usual batch is halved, if it can be, until --epochs, or else one epoch, has
    _WANTED_STEPS steps.
    """
    usual = (settings.batch_size or _BATCH_SIZE) * hardware.devices * _ACCUMULATION
    smallest = (settings.batch_size or 1) * hardware.devices
    global_batch = usual
    if hardware.own_deepspeed is not None:  # The user's file may state the usual batch sizes.
        smallest = usual
    rows_in_run = rows * (settings.epochs or 1)
    while global_batch > smallest and rows_in_run < _WANTED_STEPS * global_batch:
        global_batch //= 2
    if global_batch < usual:
        reason = f"the corpus has only {counted(rows, 'row')} and a model needs many steps"
    else:
        reason = f"{usual // hardware.devices} on each device is usual"
    return global_batch, choice_line(f"A step has {counted(global_batch, 'row')}", reason, "--global-batch")


def usual_epochs(rows: int) -> int:
    return min(math.ceil(_FEWEST_ROWS / rows), _MOST_EPOCHS)


def _choose_steps(order: Order) -> tuple[int, str]:
    """Return the steps and a line that says why. The epochs depend on the corpus alone, not on the devices."""
    rows = sum(order.draws)
    epochs = usual_epochs(rows)
    reason = f"the corpus has only {counted(rows, 'row')}" if epochs > 1 else "the corpus has enough rows"
    line = choice_line(f"The run has {counted(epochs, 'epoch')}", reason, "--epochs")
    return epochs * order.steps_per_epoch, line


def _choose_learning_rate(settings: TrainSettings, inputs: Inputs, global_batch: int) -> tuple[float, str]:
    """Return the peak learning rate, and a line that says why.

    Under Adam, the best rate falls in proportion to a model's width (Yang et al., arXiv:2203.03466). While batches
    are small, it rises with the root of their size (Malladi et al., arXiv:2205.10287).
    """
    if settings.lora_rank:
        rate = _LORA_RATE
        reason = "LoRA's adapters start from nothing"
    else:
        width = inputs.model.width or _ASSUMED_WIDTH
        batch_factor = math.sqrt(min(global_batch, _MOST_ROWS_THAT_RAISE_THE_RATE))
        exact = _MEASURED_RATE * _MEASURED_WIDTH / width * batch_factor
        rate = float(f"{min(exact, _HIGHEST_RATE):.2g}")
        reason = f"that suits a width of {width:,} and {counted(global_batch, 'row')} in a step"
    return rate, choice_line(f"The learning rate is {rate:g}", reason, "--learning-rate")


def _batch_size(settings: TrainSettings, hardware: Hardware, global_batch: int) -> int:
    """Return the rows that a device takes at once. The default drops to 1 if it does not divide the global batch."""
    batch_size = settings.batch_size or _BATCH_SIZE
    if settings.batch_size is None and global_batch % (batch_size * hardware.devices):
        batch_size = 1
    at_once = batch_size * hardware.devices
    if global_batch % at_once:
        raise UsageError(
            f"A global batch of {global_batch} rows cannot be made of {batch_size} rows on each of "
            f"{hardware.devices} devices. Change --batch-size, or make --global-batch a multiple of {at_once}."
        )
    return batch_size


def _check_warmup(settings: TrainSettings, steps: int) -> None:
    if settings.warmup_amount < steps:
        return
    if steps == 1:
        raise UsageError("--warmup would take the run's only step, at a rate of 0. Leave it out.")
    log.warning("The run ends after %d steps, before its --warmup does.", steps)


def announce(plan: TrainPlan) -> None:
    """Log the run's length, the automatic choices, the batch and the mix of folders."""
    log.info(
        f"Training {plan.inputs.model.id} on about {plan.tokens:,} tokens "
        f"in {counted(plan.steps, 'step')}, {plan.epochs:.3g}x the data."
    )
    for line in plan.choices.values():
        log.info("%s", line)
    parts = (
        "in batches that fit"
        if plan.fits_itself
        else f"as {plan.batch_size} x {plan.accumulation} accumulated"
    )
    log.info(
        f"Global batch: {counted(plan.order.global_batch, 'row')} of up to {plan.inputs.seq_length:,} tokens, "
        f"{parts} on {plan.hardware.describe()}."
    )
    if len(plan.inputs.folders) > 1:
        total = sum(plan.tokens_per_epoch)
        shares = zip(plan.inputs.folders, plan.tokens_per_epoch, strict=True)
        log.info("Mix: %s.", ", ".join(f"{folder.label} {tokens / total:.1%}" for folder, tokens in shares))
