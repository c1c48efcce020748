"""`tune`: from a checkout to a model, and a verdict on it. Start reading at pipeline.py."""

from codetune.progress import OnProgress, ignore_progress
from codetune.tune.clock import Clock
from codetune.tune.results import Cell, TunePlan, TuneResult
from codetune.tune.settings import TuneSettings

__all__ = ["Cell", "TunePlan", "TuneResult", "TuneSettings", "tune"]


def tune(settings: TuneSettings, on_progress: OnProgress = ignore_progress) -> TuneResult:
    """Score, train where that can matter, and write it all under `settings.out`."""
    clock = Clock(settings.seconds)
    from codetune.tune.pipeline import run  # Late, so that `--help` need not wait for torch.

    return run(settings, clock, on_progress)
