"""Moves data to the device and figures between ranks, without waiting for the work that is queued there."""

from typing import Any

import torch


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    # A copy from ordinary memory would wait. torch keeps the pinned block until the copy is done.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def of_all_ranks(device: torch.device, *values: Any) -> torch.Tensor:
    """Return a row of `values` for each rank, still on the device. Each value is a number or a tensor of one."""

    def as_double(value: Any) -> torch.Tensor:
        if torch.is_tensor(value):
            return value.detach().double().reshape(())
        return to_device(value, device, torch.float64)

    row = torch.stack([as_double(value) for value in values])
    if not torch.distributed.is_initialized():
        return row[None]
    rows = row.new_zeros(torch.distributed.get_world_size(), len(row))
    rows[torch.distributed.get_rank()] = row
    torch.distributed.all_reduce(rows)  # Each rank fills only its own row, so the sum gathers them.
    return rows
