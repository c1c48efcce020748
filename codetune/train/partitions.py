"""Reads and writes a whole parameter, however DeepSpeed has shared it out. Every rank must make each call."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def gathered(parameter: Any) -> AbstractContextManager[Any]:
    """Inside this, ZeRO-3's parameter is whole, and what the first rank writes into it is kept."""
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    import deepspeed

    context: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters([parameter], modifier_rank=0)
    return context


def exact_weights(parameter: Any) -> torch.Tensor:
    """The fp32 weights that the optimiser updates. ZeRO keeps them apart from those that the model uses."""
    if not _has_copy(parameter):
        return torch.as_tensor(parameter.data)
    from deepspeed.utils import safe_get_full_fp32_param

    return torch.as_tensor(safe_get_full_fp32_param(parameter))


@torch.no_grad()
def set_exact_weights(parameter: Any, weights: torch.Tensor) -> None:
    if _has_copy(parameter):
        _set_copy(parameter, weights)
    with gathered(parameter):
        parameter.data.copy_(weights)


def _has_copy(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "get_full_hp_param")


def _set_copy(parameter: Any, weights: torch.Tensor) -> None:
    from deepspeed import utils

    if not hasattr(parameter, "ds_id"):
        utils.safe_set_full_fp32_param(parameter, weights)
        return
    # At stage 3 that call fails unless the ranks divide the size, since the last one's part is padded.
    local = utils.safe_get_local_fp32_param(parameter)
    own = weights.flatten()[torch.distributed.get_rank(parameter.ds_process_group) * len(local) :][
        : len(local)
    ]
    local[: len(own)] = own
    utils.safe_set_local_fp32_param(parameter, local)
