"""Names the cause and the cure when a run is out of memory or of disk."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from codetune.errors import CodetuneError
from codetune.train.model.advice import estimate_fit
from codetune.train.plan import TrainPlan
from codetune.units import size_text

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch.save keeps the cause to itself, and libraries in Rust give it only in their text.
_TORCH_WRITE = re.compile(r"inline_container\.cc|PytorchStreamWriter|basic_ios::clear")
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")


@contextmanager
def explaining_failures(plan: TrainPlan) -> Iterator[None]:
    """Turn a lack of memory or of disk space into a CodetuneError with advice. Other errors pass through."""
    try:
        yield
    except CodetuneError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise CodetuneError(f"Out of memory on {plan.hardware.describe()}. {_cure(plan)}") from error
        in_text = _RUST_ERRNO.search(str(error))
        code = int(in_text[1]) if in_text else getattr(error, "errno", None)
        out = plan.settings.out
        if out.exists() and (code in _NO_ROOM or _TORCH_WRITE.search(str(error))):
            cause = os.strerror(code) if code else "the disk or its quota is full"
            raise CodetuneError(
                f"A write failed: {cause}. {out} has {size_text(shutil.disk_usage(out).free)} free. "
                "Make room, then carry on with --resume."
            ) from error
        raise


def _cure(plan: TrainPlan) -> str:
    if ways := estimate_fit(plan, has_failed=True).ways:
        return "\n  ".join(["Each of these should fit:", *ways])
    return (
        "Try a lower --batch-size, --gradient-checkpointing, --zero 3 with --offload, "
        "--lora-rank with --quantize 4bit, or shards with a shorter --seq-length."
    )
