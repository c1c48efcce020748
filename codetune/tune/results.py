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
    held_out: tuple[str, ...]  # The files in which the test lies.
    since: str | None  # The commit after which its lines were added. None if whole files are held out.
    training: tuple[str, ...]  # The newest first. With none, the round only scores.
    left_out: int  # The files that wait for a later round.
    saving_seconds: float  # Expected, for one checkpoint.
    finishing_seconds: float  # Expected, for training's start, its export and loading that.
    gaps: int  # The lines of the test. The time may allow fewer.
    choices: dict[str, str]  # A line for each automatic choice.


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The scores of one way of completing, on the part of the test that chose nothing."""

    is_tuned: bool
    has_retrieval: bool
    sees_suffix: bool
    min_confidence: float
    characters_saved: Figure
    gain: Figure  # In that share, over the base model alone.
    right: float | None  # The share of the suggestions, if any was shown.
    mean_length: float | None  # Of the right ones.
    wait: float | None  # The median, in seconds.
    exact_match: Figure
    bits_per_byte: Figure

    @property
    def is_baseline(self) -> bool:
        return not (self.is_tuned or self.has_retrieval)

    @property
    def name(self) -> str:
        return ("Tuned" if self.is_tuned else "Base") + (" with the repository" if self.has_retrieval else "")


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A line of the test, as it would have been typed in each way."""

    place: str
    before: str
    # By the cells' names: the line's parts, and whether each was suggested.
    typed: dict[str, list[tuple[str, bool]]]
    outcome: Literal["win", "loss", "tie"]  # Of the last way, against the one before it.


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    """A dry run has only the plan."""

    plan: TunePlan
    cells: tuple[Cell, ...] = ()
    best: Cell | None = None
    gaps: int = 0  # The lines that the cells report on.
    files: int = 0
    gaps_for_choosing: int = 0
    notes: tuple[str, ...] = ()
    verdict: str | None = None
    comparisons: tuple[Comparison, ...] = field(default=(), repr=False)
    run: Path | None = None  # That of the tuned cell.
    page: Path | None = None
    serve_command: str | None = None
