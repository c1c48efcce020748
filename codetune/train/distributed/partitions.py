"""Reads and writes a parameter that ZeRO has partitioned. Every rank must make each call."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from codetune.train import compat


def gathered(*parameters: Any) -> AbstractContextManager[Any]:
    """Inside this, ZeRO-3's parameter is whole, and what the first rank writes into it is kept."""
    if not any(map(compat.is_partitioned, parameters)):
        return nullcontext()
    import deepspeed

    context: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(
        list(parameters), modifier_rank=0
    )
    return context


def exact_rows(parameter: Any, rows: slice, zero: int) -> torch.Tensor:
    """A copy of the fp32 weights that the optimiser updates. ZeRO keeps those apart from the ones in use."""
    if not zero:
        return torch.clone(parameter.data[rows])
    shape = compat.full_shape(parameter)
    own, there, here = _own_part(parameter, rows, zero)
    values = torch.zeros(len(range(shape[0])[rows]), shape[1], dtype=torch.float32, device=_device())
    values.view(-1)[here] = own[there]
    torch.distributed.all_reduce(values)
    return values


@torch.no_grad()
def set_exact_rows(parameter: Any, rows: slice, values: torch.Tensor, zero: int) -> None:
    if zero:
        own, there, here = _own_part(parameter, rows, zero)
        own[there] = values.view(-1)[here]
        if zero == 3:  # With offload, `own` is a copy.
            from deepspeed.utils import safe_set_local_fp32_param

            safe_set_local_fp32_param(parameter, own)
    with gathered(parameter):
        parameter.data[rows] = values.to(parameter.dtype)


def _own_part(parameter: Any, rows: slice, zero: int) -> tuple[torch.Tensor, slice, slice]:
    """This rank's stretch of the flat fp32 weights; where `rows` lie in that, and where it lies in them.

    DeepSpeed's public calls would gather the whole matrix, which is gigabytes, at every step.
    """
    from deepspeed.utils import safe_get_local_fp32_param

    if zero == 3:
        own = safe_get_local_fp32_param(parameter)
        offset = torch.distributed.get_rank() * len(own)
    else:
        own, offset = compat.fp32_fragment(parameter)
    height, width = compat.full_shape(parameter)
    first, last = (row * width for row in rows.indices(height)[:2])
    start = max(first, offset)
    end = min(last, offset + len(own))
    if start >= end:
        return own.detach(), slice(0), slice(0)
    return own.detach(), slice(start - offset, end - offset), slice(start - first, end - first)


def _device() -> str:
    from deepspeed import get_accelerator

    return str(get_accelerator().current_device_name())
