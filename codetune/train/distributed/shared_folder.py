"""Finds out at the start whether all nodes see the same --out, since a resume needs the files of every rank."""

import os
import time
from pathlib import Path

import torch

from codetune.errors import CodetuneError

_SECONDS_TO_APPEAR = 10  # A network file system may show a new file late.


def require_shared(out: Path) -> None:
    """Refuse unless every rank sees a file that the first writes in `out`. All must call this, once `out` exists."""
    if not torch.distributed.is_initialized():
        return
    names = [f".shared-{os.urandom(8).hex()}"]  # A list, in which the broadcast puts the first rank's name.
    is_first = torch.distributed.get_rank() == 0
    if is_first:
        (out / names[0]).touch()
    torch.distributed.broadcast_object_list(names)
    has_seen = [False] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(has_seen, _appears(out, names[0]))
    if is_first:
        (out / names[0]).unlink()
    if not all(has_seen):
        raise CodetuneError(
            f"Rank {has_seen.index(False)} does not see the {out} that rank 0 writes, so the run could not be resumed. "
            "Put --out on storage that all nodes share."
        )


def _appears(folder: Path, name: str) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    # Listing the folder renews what the client has cached of it.
    while not (any(folder.glob(f"{name}*")) or (folder / name).exists()):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
