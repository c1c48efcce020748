"""What `codetune tune` plans and finds. Both are stored in its folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Figure = tuple[float, float, float]  # A value, and the ends of its 95% interval.


@dataclass(frozen=True, kw_only=True)
class TunePlan:
    model: str  # The base model.
    lora_rank: int | None
    quantize: Literal["none", "4bit"]
    download: int | None  # In bytes; None if the Hub did not say.
    seconds: float  # Expected, without the download.
    held_out: tuple[str, ...]  # The files of the test.
    held_out_by: Literal["commit", "file"]
    validation: tuple[str, ...]  # Those of them on which training reports its loss.
    training: tuple[str, ...]  # The newest first.
    tokens: int | None  # The most that --time leaves for training.
    saving_seconds: float  # Expected, for one checkpoint.
    gaps: int
    retrieval_tokens: int
    choices: dict[str, str]  # A line for each automatic choice.


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The scores of one way of asking. Gains are over the base model alone, with or without the suffix as here."""

    is_tuned: bool
    has_retrieval: bool
    sees_suffix: bool
    exact_match: Figure
    bits_per_byte: Figure
    exact_match_gain: Figure
    bits_saved: Figure  # As a share of the base model's.

    @property
    def is_baseline(self) -> bool:
        return not (self.is_tuned or self.has_retrieval)

    @property
    def name(self) -> str:
        return ("Tuned" if self.is_tuned else "Base") + (" with retrieval" if self.has_retrieval else "")


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A gap, as the base model alone and another cell filled it."""

    place: str
    before: str
    truth: str
    answers: dict[str, str]  # By the cells' names.
    outcome: Literal["win", "loss", "both right", "both wrong"]


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    """A dry run has only the plan."""

    plan: TunePlan
    cells: tuple[Cell, ...] = ()
    best: Cell | None = None
    gaps: int = 0
    files: int = 0  # That the gaps come from.
    notes: tuple[str, ...] = ()
    verdict: str | None = None
    comparisons: tuple[Comparison, ...] = field(default=(), repr=False)
    run: Path | None = None  # That of the tuned cells.
    page: Path | None = None
    serve_command: str | None = None
