"""Finds the largest batch that the GPU holds. The global batch stays as it is, and so does the result."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import torch

from codetune.train.model.memory import ModelShape, Setup
from codetune.train.plan import TrainPlan
from codetune.train.step.compile import has_router_loss
from codetune.train.step.device import of_all_ranks
from codetune.train.step.objective import Objective
from codetune.train.step.trials import Trials
from codetune.units import counted

log = logging.getLogger(__name__)

_USABLE = 0.92  # The rest is for fragments, and for the first compiled pass.


def fit(trials: Trials, objective: Objective) -> TrainPlan:
    """Return the plan with the largest batch that fits, and with checkpointing only if none fits without.

    If none seems to fit, the smallest is tried all the same, which may raise torch's OutOfMemoryError.
    """
    plan = trials.plan
    sizes = plan.batch_sizes()
    if has_router_loss(trials.model):  # That loss is of each batch as a whole, so its size must not vary.
        sizes = [plan.batch_size]
    shape = ModelShape.of(plan)
    can_checkpoint = trials.model.supports_gradient_checkpointing
    choices = plan.checkpointing_choices() if can_checkpoint else [plan.checkpointing]
    for checkpointing in choices:
        if checkpointing and not plan.checkpointing:
            trials.model.activation_checkpointing_enable({"use_reentrant": False})
        candidates = (replace(plan, batch_size=size, checkpointing=checkpointing) for size in sizes)
        if best := _last_that_fits(trials, objective, candidates, shape):
            how = ", with gradient checkpointing" if best.checkpointing else ""
            rows = counted(best.batch_size, "row")
            log.info("Batches of %s fit%s; %d make a step.", rows, how, best.accumulation)
            return best
    least = replace(plan, batch_size=sizes[0], checkpointing=choices[-1])
    if plan.hardware.zero < 3:  # Under ZeRO-3, a rank that ran out of memory would leave the others waiting.
        trials.worst_pass(objective, least.batch_size)
    log.warning(
        "By the estimate, which assumes AdamW, not even the smallest batch fits. The run tries it all the same."
    )
    return least


def _last_that_fits(
    trials: Trials, objective: Objective, plans: Iterable[TrainPlan], shape: ModelShape
) -> TrainPlan | None:
    """Try ever larger plans until one is too large for some rank. Return the one before it, if any."""
    best = None
    for plan in plans:
        is_too_large = not _fits(trials, objective, plan, shape)
        if of_all_ranks(trials.device, is_too_large).any():
            break
        best = plan
    return best


def _fits(trials: Trials, objective: Objective, plan: TrainPlan, shape: ModelShape) -> bool:
    """Tell whether this rank's card holds the `lasting` bytes, which stay between steps, plus a step's peak.

    The peak is measured in a real pass, except under ZeRO-3, where it is estimated.
    """
    setup = Setup.of(plan)
    device = trials.device
    room, in_use = _room_and_use(device)
    # The gradients and the optimiser's state come only with the first step.
    lasting = max(in_use, shape.lasting_bytes(setup))
    if plan.hardware.zero == 3:  # A rank that ran out of memory in a pass would leave the others waiting.
        return lasting + shape.passing_bytes(setup) <= _USABLE * room
    try:
        torch.cuda.reset_peak_memory_stats(device)
        trials.worst_pass(objective, plan.batch_size)
    except torch.OutOfMemoryError:
        return False
    passing = torch.cuda.max_memory_allocated(device) - in_use + shape.reducing_bytes(setup)
    return lasting + max(passing, shape.step_bytes(setup)) <= _USABLE * room


def _room_and_use(device: torch.device) -> tuple[int, int]:
    """Return the bytes that this process could have, without what other processes hold, and those that it has."""
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    return free + torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)
