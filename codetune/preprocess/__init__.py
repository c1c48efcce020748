"""Stage one: from a corpus to a folder of shards. pipeline.py tells the whole story."""

from __future__ import annotations

from typing import TYPE_CHECKING

from codetune.preprocess.settings import PreprocessSettings
from codetune.progress import OnProgress, ignore_progress

if TYPE_CHECKING:
    from codetune.shards.manifest import Manifest

__all__ = ["PreprocessSettings", "preprocess"]


def preprocess(settings: PreprocessSettings, on_progress: OnProgress = ignore_progress) -> Manifest:
    """Writes the folder `settings.out` and returns its manifest.

    Workers are new processes, so a script must call this under `if __name__ == "__main__":`.
    """
    from codetune.preprocess.pipeline import run  # Late, so that `--help` need not wait for pyarrow.

    return run(settings, on_progress)
