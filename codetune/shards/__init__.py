"""The folder that passes from preprocessing to training. docs/format.md specifies it.

Each function takes a path or a URL, and imports late so that `--help` need not wait for pyarrow.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from codetune.progress import OnProgress, ignore_progress

if TYPE_CHECKING:
    from codetune.shards.examples import Example
    from codetune.shards.manifest import Manifest

__all__ = [
    "Example",
    "Manifest",
    "copy_folder",
    "copy_model",
    "inspect_folder",
    "read_examples",
    "verify_folder",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        homes = {"Example": "examples", "Manifest": "manifest"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{homes[name]}"), name)


def inspect_folder(folder: str | Path) -> Manifest:
    """Return the folder's manifest. No other file is read."""
    from codetune.shards.folder import ShardFolder

    return ShardFolder(str(folder)).manifest()


def read_examples(folder: str | Path, count: int) -> list[Example]:
    """Return the first training examples, decoded, with the part that is trained."""
    from codetune.shards.examples import first_examples
    from codetune.shards.folder import ShardFolder

    return first_examples(ShardFolder(str(folder)), count)


def verify_folder(folder: str | Path, on_progress: OnProgress = ignore_progress) -> dict[str, str]:
    """Return a message for each file that is damaged, missing or stray, by its path. A whole folder has none."""
    from codetune.shards.folder import ShardFolder
    from codetune.shards.verify import problems_of

    return problems_of(ShardFolder(str(folder)), on_progress)


def copy_folder(
    source: str | Path,
    target: str | Path,
    *,
    overwrite: bool = False,
    public: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> Manifest:
    """Copy a shard folder, and check every file. Called again, it carries on."""
    from codetune.shards.folder import ShardFolder
    from codetune.shards.transfer.shards import copy

    return copy(ShardFolder(str(source)), ShardFolder(str(target)), overwrite, public, on_progress)


def copy_model(
    source: str | Path,
    target: str | Path,
    *,
    overwrite: bool = False,
    public: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> dict[str, int]:
    """Copy a run's final/, and return the size of each file. Called again, it carries on."""
    from codetune.shards.folder import ShardFolder
    from codetune.shards.transfer.models import copy

    return copy(ShardFolder(str(source)), ShardFolder(str(target)), overwrite, public, on_progress)
