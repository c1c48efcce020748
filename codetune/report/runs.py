"""What a training run has written so far."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError


@dataclass(frozen=True)
class Run:
    name: str
    is_finished: bool
    steps: int | None  # That were planned; unknown before the first checkpoint, as are the settings.
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]

    def series(self, name: str) -> list[tuple[int, float]]:
        """Return the step and the value of each finite reading of a metric."""
        lines = (line for line in self.metrics if isinstance(line.get(name), int | float))
        return [(line["step"], line[name]) for line in lines if math.isfinite(line[name])]

    def facts(self) -> list[tuple[str, object]]:
        """Return the labelled figures that sum up the run, as far as its metrics have them."""
        step = max((line["step"] for line in self.metrics), default=0)
        facts: list[tuple[str, object]] = [
            ("State", "finished" if self.is_finished else "unfinished"),
            ("Steps", f"{step:,}" + (f" of {self.steps:,}" if self.steps else "")),
        ]
        if tokens := self.series("tokens"):
            _, latest = tokens[-1]
            facts.append(("Tokens", f"{latest:,}"))
        for name, title in (("eval_loss", "Validation loss"), ("eval_bits_per_byte", "Bits per byte")):
            if values := [f"{value:.3f}" for _, value in self.series(name)]:
                facts.append((title, f"{values[0]} → {values[-1]}" if len(values) > 1 else values[0]))
        if speeds := sorted(value for _, value in self.series("tokens_per_second")):
            median = speeds[len(speeds) // 2]
            facts.append(("Tokens per second", f"{median:,.0f}"))
        return facts


def is_run(folder: str | Path) -> bool:
    return Path(folder, "metrics.jsonl").is_file()


def read_run(folder: str | Path) -> Run:
    """Read the --out of a run, finished or not."""
    from codetune.models.runs import FINAL, latest_state, read_metrics

    folder = Path(folder)
    if not is_run(folder):
        raise CodetuneError(f"{folder} has no metrics.jsonl. Pass the --out of a training run.")
    state = latest_state(folder)
    is_finished = (folder / FINAL).is_dir() and (state is None or state.step == state.steps)
    steps, settings = (state.steps, state.identity) if state else (None, {})
    return Run(folder.resolve().name, is_finished, steps, settings, read_metrics(folder))
