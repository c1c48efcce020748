"""Stage one: from a corpus to a folder of shards. Start reading at pipeline.py."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from codetune.errors import NothingNewError
from codetune.preprocess.results import Forecast, Removal, Saving
from codetune.preprocess.settings import DEFAULT_MODEL, PreprocessSettings, RemoveSettings
from codetune.progress import OnProgress, ignore_progress

if TYPE_CHECKING:
    from codetune.shards import Manifest

__all__ = [
    "Forecast",
    "NothingNewError",
    "PreprocessSettings",
    "Removal",
    "RemoveSettings",
    "Saving",
    "forecast",
    "measure_savings",
    "preprocess",
    "remove",
]


def preprocess(settings: PreprocessSettings, on_progress: OnProgress = ignore_progress) -> Manifest:
    """Write the folder `settings.out`, and return its manifest.

    Raises NothingNewError if `settings.previous` leaves nothing to train on. Workers are new processes, so a script
    must call this under `if __name__ == "__main__":`.
    """
    from codetune.preprocess.pipeline import run  # Late, so that `--help` need not wait for pyarrow.

    return run(settings, on_progress)


def forecast(settings: PreprocessSettings, on_progress: OnProgress = ignore_progress) -> Forecast:
    """Return what `preprocess` would do, judged from a sample. Nothing is written."""
    from codetune.preprocess.dry_run import run

    return run(settings, on_progress)


def remove(
    folder: str | Path, settings: RemoveSettings, on_progress: OnProgress = ignore_progress
) -> Removal:
    """Write the shard folder again, at `settings.out`, without the documents that the settings name."""
    from codetune.preprocess.removal.pipeline import run

    return run(str(folder), settings, on_progress)


def measure_savings(
    sources: Sequence[str],
    tokenizers: Sequence[str] = (DEFAULT_MODEL,),
    *,
    limit: int | None = None,
    on_progress: OnProgress = ignore_progress,
) -> list[Saving]:
    """Return what SPy saves with each tokenizer, on the Python that `preprocess` would keep, duplicates included."""
    from codetune.preprocess.savings import run

    source_names = (sources,) if isinstance(sources, str) else tuple(sources)
    tokenizer_names = (tokenizers,) if isinstance(tokenizers, str) else tuple(tokenizers)
    return run(source_names, tokenizer_names, limit, on_progress)
