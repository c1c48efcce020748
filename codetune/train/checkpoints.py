"""Seals and rotates checkpoints, finds the one to resume from, and clears --out safely."""

import json
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from codetune.errors import CodetuneError
from codetune.files import PARTIAL, follow_umask, read_json, write_text
from codetune.models.runs import (
    EARLIER_FINAL,
    FINAL,
    METRICS,
    STATE,
    RunState,
    checkpoint_of,
    checkpoints_in,
    latest_state,
    read_metrics,
    read_state,
)
from codetune.models.upgrade import comparable_identity
from codetune.options import first_change
from codetune.train.settings import TrainSettings

log = logging.getLogger(__name__)

_CHECKSUMS = "codetune_checksums.json"
_BLOCK_BYTES = 4 << 20
_HASHING_THREADS = 8


class Start(NamedTuple):
    """The checkpoint that a run resumes from."""

    checkpoint: Path
    state: RunState


def seal(checkpoint: Path, state: RunState) -> None:
    """Write the checksums and then the state, by which a checkpoint is known to be whole."""
    follow_umask(checkpoint)
    files = [path for path in sorted(checkpoint.rglob("*")) if path.is_file()]
    for path in files:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    names = [path.relative_to(checkpoint).as_posix() for path in files]
    write_text(checkpoint / _CHECKSUMS, json.dumps(_checksums(checkpoint, names, asdict(state)), indent=2))
    sizes = {name: (checkpoint / name).stat().st_size for name in [*names, _CHECKSUMS]}
    write_text(checkpoint / STATE, json.dumps(asdict(state) | {"files": sizes}, indent=2))


def intact_state(checkpoint: Path, model_only: bool = False) -> RunState | None:
    """Return a checkpoint's state, or None if a file is damaged. Without stored checksums, only sizes are compared.

    `model_only` skips the checksums of the .pt files, which hold the state of the optimiser and the schedule.
    """
    state = read_state(checkpoint)
    if state is None or _CHECKSUMS not in state.files:
        return state
    names = [name for name in state.files if name != _CHECKSUMS and not (model_only and name.endswith(".pt"))]
    try:
        stored = read_json(checkpoint / _CHECKSUMS)
        actual = _checksums(checkpoint, names, read_json(checkpoint / STATE))
        return state if actual.items() <= stored.items() else None
    except (OSError, ValueError):
        return None


def _checksums(checkpoint: Path, names: list[str], state: dict[str, Any]) -> dict[str, str]:
    """Return the checksum of each named file, and that of `state` without its list of files."""

    def of_file(name: str) -> str:
        digest = xxhash.xxh3_64()
        with (checkpoint / name).open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    of_state = xxhash.xxh3_64_hexdigest(json.dumps(state | {"files": None}).encode())
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return dict(zip(names, threads.map(of_file, names), strict=True)) | {STATE: of_state}


def rotate(out: Path, keep: int, best_step: int | None) -> None:
    for step, path in list(checkpoints_in(out).items())[:-keep]:
        if step != best_step:
            _remove(path)


def find_start(settings: TrainSettings) -> Start | None:
    """Return the checkpoint to resume from, if there is one. Nothing is changed."""
    if settings.resume_from:
        if state := intact_state(settings.resume_from):
            return Start(settings.resume_from, state)
        raise CodetuneError(
            f"{settings.resume_from} is not a whole checkpoint of codetune's. Check --resume-from."
        )
    if not settings.resume:
        return None
    for path in reversed(checkpoints_in(settings.out).values()):
        if (state := intact_state(path)) is None:
            log.warning("%s is incomplete or damaged, and is passed over.", path)
        elif _has_lost_best(path, state):
            log.warning("%s is passed over, since the best checkpoint before it is damaged.", path)
        else:
            return Start(path, state)
    log.info("%s has no whole checkpoint to resume from.", settings.out)
    return None


def _has_lost_best(checkpoint: Path, state: RunState) -> bool:
    """Tell whether `state` names an earlier checkpoint as the best, and that one is gone or damaged."""
    if state.best_step is None or state.best_step == state.step:
        return False
    return not intact_state(checkpoint_of(checkpoint.parent, state.best_step), model_only=True)


def earlier_identity(settings: TrainSettings) -> dict[str, Any]:
    """Return the identity of the run to resume, which is empty if there is none."""
    state = None
    if settings.resume_from:
        state = read_state(settings.resume_from)
    elif settings.resume:
        state = latest_state(settings.out)
    return state.identity if state else {}


def check_same_run(checkpoint: Path, before: RunState, now: RunState) -> None:
    """Refuse to resume a checkpoint that was trained with other shards, weights or settings."""
    earlier = comparable_identity(before.identity, now.identity)
    if _has_moved(earlier, now.identity):
        earlier["model"] = now.identity["model"]
    # The user may edit the model's config between runs, so only `_has_moved` compares it.
    earlier["config"] = now.identity["config"]
    if change := first_change(earlier, now.identity):
        name, difference = change
        in_plain_words = {  # The stored values of these are hashes, which would tell the user nothing.
            "shards": "other --shards",
            "base": "other weights in --model",
            "revision": "another --model",
        }
        raise CodetuneError(
            f"{checkpoint} was trained with {in_plain_words.get(name, difference)}. Resume with the same, "
            f"or start a new run from its weights with --model and another --out."
        )
    if before.step > now.steps:
        raise CodetuneError(
            f"{checkpoint} is already past the run's {now.steps} steps. Raise --max-steps or --epochs."
        )
    if before.steps != now.steps:
        log.warning(
            "The run had %d steps and now has %d, so the rate follows a new curve.", before.steps, now.steps
        )


def _has_moved(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Tell whether a local model has only moved: its config is the same, and its old folder has no config.json."""
    old = Path(str(before.get("model")))
    new = Path(now["model"])
    are_local = old.is_absolute() and new.is_absolute()
    return before["config"] == now["config"] and are_local and not (old / "config.json").exists()


def in_the_way(settings: TrainSettings, model: Path, start: Start | None) -> list[Path]:
    """Return what this run will remove from --out: checkpoints after `start` if that lies there, else all output.

    Refuse to lose finished work without --overwrite. Always refuse to remove `model`, the base weights' folder.
    """
    out = settings.out
    continues_here = start is not None and start.checkpoint.resolve().parent == out.resolve()
    found = checkpoints_in(out)
    stale = list(found.values())
    if start and continues_here:
        stale = [path for step, path in found.items() if step > start.state.step]
    results = [out / name for name in (FINAL, METRICS) if (out / name).exists() and not continues_here]
    if settings.resume:
        # Broken checkpoints may go. But if none can be resumed, one that looks whole may be another run's.
        lost = [path for path in stale + results if path.name == FINAL or (not start and _looks_whole(path))]
        cure = "Pass --overwrite in place of --resume to start again"
    elif continues_here:  # --resume-from names a checkpoint in --out.
        lost = [path for path in stale if _looks_whole(path)]
        cure = "Pass --overwrite to replace it"
    else:
        lost = stale + [path for path in results if path.name == FINAL or _has_steps(path)]
        cure = "Pass --overwrite to replace it" if start else "Pass --resume or --overwrite"
    if lost and not settings.overwrite:
        raise CodetuneError(f"{lost[-1]} is from an earlier run. {cure}, or choose another --out.")
    replaced = [*stale, out / FINAL, out / EARLIER_FINAL]
    if any(model.resolve().is_relative_to(path.resolve()) for path in replaced):
        raise CodetuneError(f"--model lies in {out}, and this run would replace it. Choose another --out.")
    return stale + results


def prepare_folder(out: Path, stale: list[Path], start: Start | None) -> None:
    """Remove the `stale` paths, of which final/ is only renamed. Restart metrics.jsonl with the lines up to `start`."""
    metrics = read_metrics(start.checkpoint.resolve().parent) if start else []
    for path in [*stale, *out.glob(f"{FINAL}*{PARTIAL}")]:
        if path.name == FINAL:
            shutil.rmtree(out / EARLIER_FINAL, ignore_errors=True)
            path.rename(out / EARLIER_FINAL)
        else:
            _remove(path)
    lines = [json.dumps(line) + "\n" for line in metrics if start and line["step"] <= start.state.step]
    write_text(out / METRICS, "".join(lines))


def _looks_whole(path: Path) -> bool:
    """Tell whether a checkpoint may be someone's finished work: a sealed one of ours, or another tool's."""
    is_foreign = (path / "trainer_state.json").exists() and not (path / "codetune.json").exists()
    return is_foreign or (path / STATE).exists()


def _has_steps(metrics: Path) -> bool:
    return b'"loss"' in metrics.read_bytes()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        # These two go first, so that a checkpoint that is half removed does not look whole.
        (path / STATE).unlink(missing_ok=True)
        (path / "trainer_state.json").unlink(missing_ok=True)
        shutil.rmtree(path)
    else:
        path.unlink()
