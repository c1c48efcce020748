"""The options of `codetune tune`."""

from dataclasses import dataclass
from pathlib import Path

from codetune.errors import UsageError
from codetune.options import ARGUMENTS, MOST_USED, Options, option, required
from codetune.units import parse_duration

FEWEST_GAPS = 12
USUAL_GAPS = 1600


@dataclass(frozen=True, kw_only=True)
class TuneSettings(Options):
    folder: Path = required(ARGUMENTS, "A checkout, or any folder of code.")
    out: Path = option(Path("tuned"), MOST_USED, "The folder for the shards, the run and the verdict.")
    model: str | None = option(
        None, MOST_USED, "A Hub id or folder. By default, the largest that suits this machine."
    )
    time: str | None = option(
        None, MOST_USED, "End within this time, such as 20m, by training and scoring less."
    )
    exclude: tuple[str, ...] = option(
        (), MOST_USED, "Neither train on nor retrieve files that match: 'tests/'."
    )
    gaps: int | None = option(
        None, MOST_USED, "The lines to score. By default 1,600, or as many as --time allows.", low=FEWEST_GAPS
    )
    report_to: tuple[str, ...] = option(
        (), MOST_USED, "Also log training to tensorboard, wandb, mlflow or the like."
    )
    dry_run: bool = option(False, MOST_USED, "Print the model, the download and the time. Loads no weights.")
    overwrite: bool = option(
        False, MOST_USED, "Start again from the base model, and replace what --out holds."
    )

    def _check(self) -> None:
        try:
            parse_duration("1s" if self.time is None else self.time)
        except ValueError as error:
            raise UsageError(f"--time: {error}") from error

    @property
    def seconds(self) -> float | None:
        return parse_duration(self.time) if self.time else None
