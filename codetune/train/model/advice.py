"""Estimates whether a run fits its cards, and which flags would make it fit."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from codetune.train.model.memory import ModelShape, Setup
from codetune.train.plan import TrainPlan
from codetune.units import size_text

_CONTEXT_BYTES = 0.7e9  # CUDA's own share of a card, and what fragments leave of the rest.
_USABLE = 0.92
_RANK = 16


class Verdict(NamedTuple):
    setup: Setup  # The one that the run would take.
    memory: int
    fits: bool | None  # None without a GPU.
    ways: tuple[str, ...]


def fits(shape: ModelShape, setup: Setup, memory: int) -> bool:
    return shape.peak_bytes(setup) <= _USABLE * (memory - _CONTEXT_BYTES)


def _first_that_fits(shape: ModelShape, setups: Iterable[Setup], memory: int) -> Setup | None:
    return next((setup for setup in setups if fits(shape, setup, memory)), None)


def estimate_fit(plan: TrainPlan, has_failed: bool = False) -> Verdict:
    """Return the verdict. With `has_failed` the run is known not to fit, so only what takes clearly less is advised."""
    shape = ModelShape.of(plan)
    setup = Setup.of(plan)
    memory = plan.hardware.memory
    if not memory:
        return Verdict(setup, shape.peak_bytes(setup), None, ())
    length = plan.inputs.seq_length
    choices = [setup]
    if plan.fits_itself:
        choices = [
            replace(setup, tokens=size * length, checkpointing=checkpointing)
            for checkpointing in plan.checkpointing_choices()
            for size in reversed(plan.batch_sizes())
        ]
    best = _first_that_fits(shape, choices, memory)
    if best and not has_failed:
        return Verdict(best, shape.peak_bytes(best), True, ())
    needed = shape.peak_bytes(choices[-1])
    if has_failed:
        memory = min(memory, int(0.9 * needed / _USABLE + _CONTEXT_BYTES))
    least = replace(setup, tokens=length, checkpointing=True)
    global_batch = plan.order.global_batch
    # Flags that were given would keep the run from fitting itself.
    small = (
        ""
        if least == choices[-1]
        else f"--batch-size 1 --global-batch {global_batch} --gradient-checkpointing "
    )
    if small and fits(shape, least, memory):
        return Verdict(
            choices[-1], needed, False, (f"{small.strip()}: the same result, up to a third slower.",)
        )
    is_batch_free = "global_batch" in plan.choices and not (small or plan.settings.resume)
    found = ways(shape, least, memory, None if is_batch_free else global_batch)
    if "--global-batch" in small:
        found = ((flags.replace(f" --global-batch {global_batch}", ""), cost) for flags, cost in found)
    return Verdict(choices[-1], needed, False, tuple(f"{small}{flags}: {cost}." for flags, cost in found))


def ways(shape: ModelShape, setup: Setup, memory: int, global_batch: int | None) -> Iterator[tuple[str, str]]:
    """Yield flags and their cost, for a `setup` of one row with checkpointing.

    Those that keep the result come first.
    """
    stages = [stage for stage in (2, 3) if stage >= setup.zero and not (setup.quantized and stage == 3)]
    offloaded = (
        replace(setup, zero=stage, offload_optimizer=True, offload_weights=stage == 3) for stage in stages
    )
    if fitting := _first_that_fits(shape, offloaded, memory):
        yield (
            f"--zero {fitting.zero} --offload",
            f"all is trained as before, with {size_text(shape.host_bytes(fitting))} of RAM and a slower step",
        )
    counts = [count for count in (2, 4, 8, 16, 32, 64) if count > setup.devices]
    if global_batch:
        counts = [count for count in counts if global_batch % count == 0]
    shared = (replace(setup, devices=count, zero=stage) for count in counts for stage in stages)
    if fitting := _first_that_fits(shape, shared, memory):
        flags = f"--devices {fitting.devices} --zero {fitting.zero}"
        if global_batch:
            flags += f" --global-batch {global_batch}"
        yield flags, f"all is trained as before, on {fitting.devices} such cards"
    lora = replace(setup, lora_rank=setup.lora_rank or _RANK)
    if not setup.lora_rank and fits(shape, lora, memory):
        yield f"--lora-rank {_RANK}", "trains adapters alone, which learn less of a large corpus"
    qlora = replace(lora, quantized=True, zero=min(setup.zero, 2), offload_weights=False)
    flags = f"--lora-rank {qlora.lora_rank} --quantize 4bit"
    if setup.zero == 3:
        flags += " --zero 2"
    if not setup.quantized and fits(shape, qlora, memory):
        yield flags, "trains adapters on rounded weights, a little less exactly and more slowly than LoRA"
        return
    for start, shortened in (("", setup), (f"{flags}, and ", qlora)):
        lengths = (1 << power for power in range(17, 8, -1) if 1 << power < setup.tokens)
        if length := next((n for n in lengths if fits(shape, replace(shortened, tokens=n), memory)), None):
            yield f"{start}shards made with --seq-length {length}", "the model sees less at once"
            return
