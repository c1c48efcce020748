"""Reads and writes a parameter that ZeRO has partitioned. Every rank must make each call.

`zero` is ZeRO's stage, or 0 without it. A fragment is one rank's stretch of a parameter's flattened fp32 weights.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from codetune.train import compat


def gathered(*parameters: Any) -> AbstractContextManager[Any]:
    """Return a context in which ZeRO-3's parameters are whole, and what the first rank writes into them is kept."""
    if not any(map(compat.is_partitioned, parameters)):
        return nullcontext()
    import deepspeed

    context: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(
        list(parameters), modifier_rank=0
    )
    return context


def exact_rows(parameter: Any, rows: slice, zero: int) -> torch.Tensor:
    """Return a copy of the fp32 weights that the optimiser updates, which ZeRO keeps apart from those in use."""
    if not zero:
        return torch.clone(parameter.data[rows])
    height, width = compat.full_shape(parameter)
    fragment, in_fragment, in_rows = _own_part(parameter, rows, zero)
    values = torch.zeros(len(range(height)[rows]), width, dtype=torch.float32, device=_device())
    values.view(-1)[in_rows] = fragment[in_fragment]
    torch.distributed.all_reduce(values)  # Each rank has filled in its own part, so the sum is the whole.
    return values


@torch.no_grad()
def set_exact_rows(parameter: Any, rows: slice, values: torch.Tensor, zero: int) -> None:
    """Write `values` to these rows, both in the optimiser's fp32 weights and in the weights in use."""
    if zero:
        fragment, in_fragment, in_rows = _own_part(parameter, rows, zero)
        fragment[in_fragment] = values.view(-1)[in_rows]
        if zero == 3:  # With offload, the fragment is a copy.
            from deepspeed.utils import safe_set_local_fp32_param

            safe_set_local_fp32_param(parameter, fragment)
    with gathered(parameter):
        parameter.data[rows] = values.to(parameter.dtype)


def _own_part(parameter: Any, rows: slice, zero: int) -> tuple[torch.Tensor, slice, slice]:
    """Return this rank's fragment of the flat fp32 weights, and two slices that select its overlap with `rows`.

    The first slice indexes the fragment, and the second the flattened rows. DeepSpeed's public calls would gather
    the whole matrix, which is gigabytes, at every step.
    """
    from deepspeed.utils import safe_get_local_fp32_param

    if zero == 3:
        fragment = safe_get_local_fp32_param(parameter)
        offset = torch.distributed.get_rank() * len(fragment)
    else:
        fragment, offset = compat.fp32_fragment(parameter)
    height, width = compat.full_shape(parameter)
    first_row, end_row, _ = rows.indices(height)
    rows_offset = first_row * width
    start = max(rows_offset, offset)  # The overlap, as positions in the whole flattened matrix.
    end = min(end_row * width, offset + len(fragment))
    if start >= end:
        return fragment.detach(), slice(0), slice(0)
    in_fragment = slice(start - offset, end - offset)
    in_rows = slice(start - rows_offset, end - rows_offset)
    return fragment.detach(), in_fragment, in_rows


def _device() -> str:
    from deepspeed import get_accelerator

    return str(get_accelerator().current_device_name())
