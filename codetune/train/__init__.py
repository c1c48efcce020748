"""Stage two: from folders of shards to a model. Start reading at pipeline.py."""

from codetune.progress import OnProgress, ignore_progress
from codetune.train.settings import TrainResult, TrainSettings

__all__ = ["TrainResult", "TrainSettings", "train"]


def train(settings: TrainSettings, on_progress: OnProgress = ignore_progress) -> TrainResult:
    """Train a model, and write checkpoints, metrics.jsonl and final/ under `settings.out`."""
    from codetune.train.distributed.launch import launch  # Late, so that `--help` need not wait for torch.

    return launch(settings, on_progress)
