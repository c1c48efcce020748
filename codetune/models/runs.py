"""The folder of a training run: its checkpoints, metrics.jsonl and final/."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError
from codetune.models.upgrade import upgraded_identity

DEFAULT_RUN = Path("checkpoints")
METRICS = "metrics.jsonl"
FINAL = "final"
EARLIER_FINAL = "final-earlier"  # The model that --overwrite replaces, until the new one is whole.
TRACKING = "tracking.json"  # The ids of the run in the tools of --report-to.
TENSORBOARD = "runs"
LOCK = ".lock"
STATE = "codetune_state.json"  # Written last, so a checkpoint that has it is whole.
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# All that a run writes.
ENTRIES = re.compile(
    r"\.lock|checkpoint-\d+|final-earlier|runs|(?:tracking\.json|metrics\.jsonl|final)(?:.*\.partial)?"
)


@dataclass
class RunState:
    """What the Trainer's own checkpoint does not hold."""

    identity: dict[str, Any]
    devices: int
    steps: int
    step: int = 0
    skipped_steps: int = 0  # Of the schedule, to keep --time.
    tokens: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    files: dict[str, int] = field(default_factory=dict)  # With sizes, so that a partial copy is noticed.
    choices: dict[str, str] = field(default_factory=dict)  # A line for each automatic choice.
    folders: list[str] = field(default_factory=list)  # Where the shards were.
    # What the probe chose, which changes only the speed.
    execution: dict[str, Any] = field(default_factory=dict)
    # The losses of a few tokens at step 0 and now, against which the export is checked.
    first_losses: list[float] = field(default_factory=list)
    sample_losses: list[float] = field(default_factory=list)


def checkpoint_of(out: Path, step: int) -> Path:
    return out / f"checkpoint-{step}"


def checkpoints_in(out: Path) -> dict[int, Path]:
    """Return a run's checkpoints by their step, the earliest first, whether or not they are whole."""
    found = {
        int(match[1]): path
        for path in out.glob("checkpoint-*")
        if (match := _CHECKPOINT.fullmatch(path.name))
    }
    return dict(sorted(found.items()))


def read_state(checkpoint: Path) -> RunState | None:
    """Return a checkpoint's state, or None unless the checkpoint is whole."""
    try:
        state = RunState(**json.loads((checkpoint / STATE).read_bytes()))
        state.identity = upgraded_identity(state.identity)
        is_whole = all((checkpoint / name).stat().st_size == size for name, size in state.files.items())
        return state if is_whole else None
    except (OSError, ValueError, TypeError):
        return None


def latest_state(out: Path) -> RunState | None:
    """Return the state of the run's last whole checkpoint."""
    states = map(read_state, reversed(checkpoints_in(out).values()))
    return next(filter(None, states), None)


def read_metrics(out: Path) -> list[dict[str, Any]]:
    """Return the whole lines of metrics.jsonl. A killed run may have left half of one."""
    if not (out / METRICS).exists():
        return []
    *lines, _unfinished = (out / METRICS).read_bytes().split(b"\n")
    try:
        records = (json.loads(line) for line in lines if line.strip())
        return [record | {"step": int(record["step"])} for record in records]
    except (ValueError, KeyError, TypeError) as error:
        raise CodetuneError(f"{out / METRICS} is damaged ({error!r}). Mend or remove it.") from error
