"""Using a trained model: generation."""

from codetune.evaluate.settings import GenerateSettings, Generation

__all__ = ["GenerateSettings", "Generation", "generate"]


def generate(settings: GenerateSettings) -> Generation:
    """Continues or answers the prompt, in Python whatever the model writes."""
    from codetune.evaluate.generation import run  # Late, so that `--help` need not wait for torch.

    return run(settings)
