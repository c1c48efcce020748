"""`generate` and `evaluate`. The functions import late, so that `--help` need not wait for torch."""

from collections.abc import Callable

from codetune.evaluate.settings import EvaluateSettings, GenerateSettings, Scores
from codetune.inference.sampling import Generation
from codetune.progress import OnProgress, ignore_progress

__all__ = ["EvaluateSettings", "GenerateSettings", "Generation", "Scores", "evaluate", "generate"]


def generate(settings: GenerateSettings, on_text: Callable[[str], object] = lambda text: None) -> Generation:
    """Continue or answer the prompt, in Python whatever the model writes. `on_text` gets the text as it comes."""
    from codetune.evaluate.generation import run

    return run(settings, on_text)


def evaluate(settings: EvaluateSettings, on_progress: OnProgress = ignore_progress) -> list[Scores]:
    """Return the scores of each model, in order."""
    from codetune.evaluate.pipeline import run

    return run(settings, on_progress)
