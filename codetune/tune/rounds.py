"""rounds.json: what each call of `codetune tune` planned and found. Round N has the folders shards-N and run-N."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc
import pydantic

from codetune.encode.documents import StoredDocuments
from codetune.errors import CodetuneError, first_line
from codetune.files import write_text
from codetune.models.winner import ROUNDS
from codetune.tune.results import TunePlan, TuneResult
from codetune.tune.upgrade import FORMAT_VERSION, upgraded_rounds

PAGE = "verdict.html"
# All that tuning writes.
ENTRIES = re.compile(
    r"\.lock|\.gitignore|(?:shards|run)-\d+|(?:(?:rounds|winner|checks)\.json|verdict\.html).*"
)


@dataclass(kw_only=True)
class Round:
    number: int
    folder: str  # The source, as an absolute path.
    exclude: tuple[str, ...]
    time: str | None
    gaps: int | None
    code: str  # A hash of all the code that the source had.
    plan: TunePlan
    parents: tuple[int, ...]  # The rounds that its model goes on from, the oldest first.
    may_train: bool = True  # False if only a larger test was asked for.
    length: dict[str, int] | None = None  # The run's steps and intervals, once they are settled.
    is_done: bool = False
    result: TuneResult | None = None
    is_kept: bool = True  # False if its model scored below its parent's.

    @property
    def lineage(self) -> tuple[int, ...]:
        """Return the rounds that trained the model from which the next one goes on."""
        has_new_model = self.is_done and self.is_kept and self.plan.training
        return (*self.parents, self.number) if has_new_model else self.parents


@dataclass
class _StoredRounds:
    format_version: int
    rounds: list[Round]


def shards_of(out: Path, number: int) -> Path:
    return out / f"shards-{number}"


def run_of(out: Path, number: int) -> Path:
    return out / f"run-{number}"


def trained_texts(out: Path, numbers: tuple[int, ...]) -> list[str]:
    """Return what some rounds trained on. Their shards are the one record of that."""
    texts: list[str] = []
    for number in numbers:
        if not shards_of(out, number).exists():
            raise CodetuneError(
                f"{shards_of(out, number)} is gone, and an update must know what was trained on. "
                "Bring it back, or start again with --overwrite."
            )
        stored = StoredDocuments(str(shards_of(out, number)), held_out_for=None)
        texts += map(stored.text, stored.records(pc.field("split") == "train"))
    return texts


def read_rounds(out: Path) -> list[Round]:
    file = out / ROUNDS
    if not file.exists():
        return []
    try:
        stored = upgraded_rounds(json.loads(file.read_bytes()), file)
        return pydantic.TypeAdapter(_StoredRounds).validate_python(stored).rounds
    except (ValueError, LookupError, TypeError) as error:
        raise CodetuneError(f"{file} is damaged ({first_line(error)}). Choose another --out.") from error


def write_rounds(out: Path, rounds: list[Round]) -> None:
    stored = _StoredRounds(FORMAT_VERSION, rounds)
    write_text(out / ROUNDS, pydantic.TypeAdapter(_StoredRounds).dump_json(stored).decode())


def remove_folders(out: Path, rounds: list[Round]) -> None:
    for old in rounds:
        for folder in (shards_of(out, old.number), run_of(out, old.number)):
            if folder.exists():
                shutil.rmtree(folder)
