"""Estimates whether a run fits its cards, and which flags would make it fit."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from codetune.train.model.memory import ModelShape, Setup
from codetune.train.plan import TrainPlan
from codetune.units import size_text

_CONTEXT_BYTES = 0.7e9  # CUDA's own share of a card.
_USABLE = 0.92  # What fragments leave of the rest.
_RANK = 16
_CLEARLY_LESS = 0.9  # Of the memory of a run that has failed.
_CARD_COUNTS = (2, 4, 8, 16, 32, 64)
_ROW_LENGTHS = tuple(1 << power for power in range(17, 8, -1))  # From 131,072 down to 512.


class Verdict(NamedTuple):
    setup: Setup  # The one that the run would take.
    memory: int
    fits: bool | None  # None without a GPU.
    ways: tuple[str, ...]


class Way(NamedTuple):
    """Flags that would make a run fit, and what they cost."""

    flags: str
    cost: str


def fits(shape: ModelShape, setup: Setup, memory: int) -> bool:
    return shape.peak_bytes(setup) <= _USABLE * (memory - _CONTEXT_BYTES)


def _first_that_fits(shape: ModelShape, setups: Iterable[Setup], memory: int) -> Setup | None:
    return next((setup for setup in setups if fits(shape, setup, memory)), None)


def estimate_fit(plan: TrainPlan, has_failed: bool = False) -> Verdict:
    """Return the fastest setup that fits a card, or else the smallest, with advice on flags that would fit.

    `has_failed` says that the run has already run out of memory, whatever the estimate is.
    """
    shape = ModelShape.of(plan)
    setup = Setup.of(plan)
    memory = plan.hardware.memory
    if not memory:
        return Verdict(setup, shape.peak_bytes(setup), fits=None, ways=())
    choices = _setups_to_try(plan, setup)
    best = _first_that_fits(shape, choices, memory)
    if best and not has_failed:
        return Verdict(best, shape.peak_bytes(best), fits=True, ways=())
    smallest = choices[-1]
    needed = shape.peak_bytes(smallest)
    if has_failed:  # The estimate may be too low, so advise only what needs at most _CLEARLY_LESS of it.
        smaller_card = int(_CLEARLY_LESS * needed / _USABLE + _CONTEXT_BYTES)
        memory = min(memory, smaller_card)
    advice = tuple(f"{way.flags}: {way.cost}." for way in _ways_from(plan, shape, smallest, memory))
    return Verdict(smallest, needed, fits=False, ways=advice)


def _setups_to_try(plan: TrainPlan, setup: Setup) -> list[Setup]:
    """Return the setups among which the run would choose, from the fastest to the smallest."""
    if not plan.fits_itself:  # The run does not search for its batch size.
        return [setup]
    return [
        replace(setup, tokens=size * plan.inputs.seq_length, checkpointing=checkpointing)
        for checkpointing in plan.checkpointing_choices()
        for size in reversed(plan.batch_sizes())
    ]


def _ways_from(plan: TrainPlan, shape: ModelShape, smallest: Setup, memory: int) -> list[Way]:
    """Return the ways to fit a run. `smallest` is the least setup that its present flags let it choose."""
    one_row = replace(smallest, tokens=plan.inputs.seq_length, checkpointing=True)
    global_batch = plan.order.global_batch
    if one_row == smallest:
        # The global batch may change if codetune chose it, unless a run is resumed.
        is_batch_free = "global_batch" in plan.choices and not plan.settings.resume
        return list(_ways(shape, one_row, memory, None if is_batch_free else global_batch))
    return _ways_after_shrinking(shape, one_row, memory, global_batch)


def _ways_after_shrinking(shape: ModelShape, one_row: Setup, memory: int, global_batch: int) -> list[Way]:
    """Advise a batch of one row with checkpointing, alone if that fits, and else together with each further way."""
    batch_flag = f" --global-batch {global_batch}"
    shrinking = f"--batch-size 1{batch_flag} --gradient-checkpointing"
    if fits(shape, one_row, memory):
        return [Way(shrinking, "the same result, up to a third slower")]
    further = _ways(shape, one_row, memory, global_batch)  # These may name the batch a second time.
    return [Way(f"{shrinking} {way.flags.replace(batch_flag, '')}", way.cost) for way in further]


def _ways(shape: ModelShape, setup: Setup, memory: int, global_batch: int | None) -> Iterator[Way]:
    """Yield the ways to fit a `setup` of one row with checkpointing. Those that keep the result come first.

    `global_batch` is the rows of a step that the advice must keep, or None if they may change.
    """
    yield from _by_offload(shape, setup, memory)
    yield from _by_more_cards(shape, setup, memory, global_batch)
    yield from _by_training_less(shape, setup, memory)


def _possible_stages(setup: Setup) -> list[int]:
    """Return the stages of ZeRO that split no less than the present one. ZeRO-3 cannot split quantised weights."""
    stages = [2] if setup.quantized else [2, 3]
    return [stage for stage in stages if stage >= setup.zero]


def _by_offload(shape: ModelShape, setup: Setup, memory: int) -> Iterator[Way]:
    """Yield the lowest stage of ZeRO that fits with --offload, if any does."""
    offloaded = [
        replace(setup, zero=stage, offload_optimizer=True, offload_weights=stage == 3)
        for stage in _possible_stages(setup)
    ]
    if fitting := _first_that_fits(shape, offloaded, memory):
        ram = size_text(shape.host_bytes(fitting))
        yield Way(
            f"--zero {fitting.zero} --offload",
            f"all is trained as before, with {ram} of RAM and a slower step",
        )


def _by_more_cards(shape: ModelShape, setup: Setup, memory: int, global_batch: int | None) -> Iterator[Way]:
    """Yield the fewest cards that fit, if any do. Their number must divide a `global_batch` that is given."""
    counts = [count for count in _CARD_COUNTS if count > setup.devices]
    if global_batch:
        counts = [count for count in counts if global_batch % count == 0]
    shared = [
        replace(setup, devices=count, zero=stage) for count in counts for stage in _possible_stages(setup)
    ]
    if fitting := _first_that_fits(shape, shared, memory):
        flags = f"--devices {fitting.devices} --zero {fitting.zero}"
        if global_batch:
            flags += f" --global-batch {global_batch}"
        yield Way(flags, f"all is trained as before, on {fitting.devices} such cards")


def _by_training_less(shape: ModelShape, setup: Setup, memory: int) -> Iterator[Way]:
    """Yield LoRA and QLoRA where they fit. Shorter rows are advised only if even QLoRA does not."""
    lora = replace(setup, lora_rank=setup.lora_rank or _RANK)
    if not setup.lora_rank and fits(shape, lora, memory):
        yield Way(f"--lora-rank {_RANK}", "trains adapters alone, which learn less of a large corpus")
    qlora = replace(lora, quantized=True, zero=min(setup.zero, 2), offload_weights=False)
    qlora_flags = f"--lora-rank {qlora.lora_rank} --quantize 4bit"
    if setup.zero == 3:
        qlora_flags += " --zero 2"
    if not setup.quantized and fits(shape, qlora, memory):
        yield Way(
            qlora_flags, "trains adapters on rounded weights, a little less exactly and more slowly than LoRA"
        )
    elif length := _longest_row_that_fits(shape, setup, memory):
        yield Way(f"shards made with --seq-length {length}", "the model sees less at once")
    elif length := _longest_row_that_fits(shape, qlora, memory):
        yield Way(f"{qlora_flags}, and shards made with --seq-length {length}", "the model sees less at once")


def _longest_row_that_fits(shape: ModelShape, setup: Setup, memory: int) -> int | None:
    shorter = [replace(setup, tokens=length) for length in _ROW_LENGTHS if length < setup.tokens]
    fitting = _first_that_fits(shape, shorter, memory)
    return fitting.tokens if fitting else None
