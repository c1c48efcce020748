"""`tune`: from a checkout to a model, and a verdict on it. Start reading at pipeline.py."""

from codetune.progress import OnProgress, ignore_progress
from codetune.tune.results import Cell, TunePlan, TuneResult
from codetune.tune.settings import TuneSettings

__all__ = ["Cell", "TunePlan", "TuneResult", "TuneSettings", "tune"]


def tune(settings: TuneSettings, on_progress: OnProgress = ignore_progress) -> TuneResult:
    """Preprocess, train and score, and write it all under `settings.out`."""
    from codetune.tune.pipeline import run  # Late, so that `--help` need not wait for torch.

    return run(settings, on_progress)
