"""Reads the rounds.json of earlier releases."""

from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError

FORMAT_VERSION = 2
_SAVES_TO_FINISH = 4  # Format 1 has no time for finishing, so it is taken as that of so many checkpoints.


def upgraded_rounds(stored: Any, file: Path) -> Any:
    if isinstance(stored, list):  # Format 1 had no version.
        return {"format_version": FORMAT_VERSION, "rounds": list(map(_of_format_1, stored))}
    if stored["format_version"] > FORMAT_VERSION:
        raise CodetuneError(f"A later release of codetune wrote {file}. Upgrade codetune.")
    return stored


def _of_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a round of format 1. Its scores were of another kind and are dropped, so the next call scores anew."""
    plan = old["plan"] | {
        "since": None,
        "left_out": 0,
        "finishing_seconds": _SAVES_TO_FINISH * old["plan"]["saving_seconds"],
    }
    return old | {
        "plan": plan,
        "gaps": None,
        "code": "",  # This matches no hash, so the code counts as changed.
        "is_done": old["result"] is not None,
        "result": None,
    }
