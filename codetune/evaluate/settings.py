"""The options of `codetune generate` and `evaluate`, and their results."""

from dataclasses import dataclass
from pathlib import Path

from codetune.inference.sampling import Sampling
from codetune.options import option, refuse_together, refuse_unused, required

COMPLETION = "completion"


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(Sampling):
    model: str = required("Model", "A run, a model folder or a Hub id.")
    prompt: str | None = option(None, "Prompt", "Unfinished code, or a request. By default, standard input.")
    prompt_file: Path | None = option(None, "Prompt", "Read the prompt from this file.")
    suffix: str | None = option(None, "Prompt", "The code after a gap, for a model that fills in the middle.")
    system: str | None = option(None, "Prompt", "A system message, for a model that converses.")
    messages: Path | None = option(
        None, "Prompt", "A JSON file of earlier turns, each with a role and content."
    )
    chat: bool | None = option(
        None, "Prompt", "Apply the chat template. By default, as the model was trained."
    )
    spy: bool | None = option(None, "Prompt", "Convert code to SPy and back. By default, as it was trained.")
    raw: bool = option(False, "Prompt", "Print the model's own text, such as SPy, and not Python.")

    def _check(self) -> None:
        super()._check()
        refuse_together(self, "prompt", "prompt_file")
        refuse_together(self, "suffix", "system")
        refuse_together(self, "suffix", "messages")
        if self.chat:
            refuse_unused(self, "suffix", where="with --chat")
            if self.spy:
                refuse_unused(self, "spy", where="with --chat")
        refuse_together(self, "suffix", "spy")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Sampling):
    model: tuple[str, ...] = option(
        (), "Model", "A run, a model folder or a Hub id. Repeat it. By default, checkpoints/ and its base."
    )
    dataset: str | None = option(
        None, "What", "Code to predict: a source, or a shard folder's validation. By default, the run's."
    )
    benchmark: str | None = option(
        None, "What", "completion, of lines in --dataset; humaneval, mbpp, or such a file."
    )
    limit: int | None = option(None, "What", "Take only this many documents, tasks or lines.", low=1)

    samples: int = option(1, "Benchmark", "Answers to each task. More than one needs a --temperature.", low=1)
    max_new_tokens: int | None = option(  # type: ignore[assignment]
        None, "Sampling", "Stop an answer after this many tokens. By default 512, or 64 in a gap.", low=1
    )
    suffix: bool | None = option(
        None, "Benchmark", "Show the text after a gap. By default, to each model that has learned FIM."
    )
    retrieval_tokens: int | None = option(
        None, "Benchmark", "The most tokens of snippets for a gap. By default 0, or 1,024 on a GPU.", low=0
    )
    min_confidence: float | None = option(
        None, "Benchmark", "Where a suggestion ends, as in `serve`. By default 0.6.", low=0, high=1
    )
    chat: bool | None = option(
        None, "Benchmark", "Ask in a conversation. By default, as each model was trained."
    )
    batch_size: int = option(8, "Benchmark", "Answers to tasks that are written at once.", low=1)
    allow_code_execution: bool = option(False, "Benchmark", "Run the answers, with no sandbox, for pass@k.")
    timeout: float = option(10.0, "Benchmark", "Seconds for an answer and its tests.", low=0.01, high=86_400)
    out: Path = option(Path("samples"), "Benchmark", "The folder for the answers.")
    overwrite: bool = option(False, "Benchmark", "Replace earlier answers there.")

    def _check(self) -> None:
        super()._check()
        if not self.benchmark:
            refuse_unused(self, "samples", "chat", "allow_code_execution", where="without --benchmark")
        elif self.benchmark == COMPLETION:
            refuse_unused(self, "samples", "chat", "allow_code_execution", where="on --benchmark completion")
        elif not self.temperature:
            refuse_unused(self, "samples", where="at --temperature 0, where all answers are the same")


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A figure that was not asked for is None."""

    model: str
    bits_per_byte: float | None = None
    tokens_per_byte: float | None = None
    pass_at: dict[int, float] | None = None
    parses: float | None = None  # The share of the answers.
    cut_short: float | None = None  # The share that --max-new-tokens or the context ended.
    tokens_per_answer: float | None = None
    chat: bool | None = None  # Whether the tasks were asked in a conversation.
    samples: Path | None = None
    characters_saved: float | None = None  # Shares, with retrieval.
    right: float | None = None  # Of the suggestions that were shown.
    exact_match: float | None = None
    edit_similarity: float | None = None
    characters_saved_alone: float | None = None  # Without it.
    right_alone: float | None = None
    exact_match_alone: float | None = None
    edit_similarity_alone: float | None = None
    gaps: int | None = None
    files: int | None = None  # That the gaps come from.
    sees_suffix: bool | None = None
    # From the first model's figures, each with its 95% interval.
    differences: dict[str, tuple[float, float, float]] | None = None
    # The same, but from the first model's figures without retrieval, and each in words.
    gains: dict[str, tuple[float, float, float]] | None = None
    verdicts: dict[str, str] | None = None
