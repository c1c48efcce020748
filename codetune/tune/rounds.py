"""rounds.json: what each call of `codetune tune` planned and found. Round N has the folders shards-N and run-N."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pydantic

from codetune.errors import CodetuneError, first_line
from codetune.files import write_text
from codetune.models.winner import ROUNDS
from codetune.sources.document import Document
from codetune.tune.results import TunePlan, TuneResult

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
    plan: TunePlan
    hashes: frozenset[str]  # Of all the code that the source had.
    parents: tuple[int, ...]  # The rounds that its model goes on from, the oldest first.
    length: dict[str, int] | None = None  # The run's steps and intervals, once they are settled.
    result: TuneResult | None = None
    is_kept: bool = True  # False if its model scored below its parent's.

    def changed_among(self, documents: list[Document]) -> list[Document]:
        return [document for document in documents if document.content_hash not in self.hashes]


def shards_of(out: Path, number: int) -> Path:
    return out / f"shards-{number}"


def run_of(out: Path, number: int) -> Path:
    return out / f"run-{number}"


def read_rounds(out: Path) -> list[Round]:
    if not (out / ROUNDS).exists():
        return []
    try:
        return pydantic.TypeAdapter(list[Round]).validate_json((out / ROUNDS).read_bytes())
    except ValueError as error:
        raise CodetuneError(
            f"{out / ROUNDS} is damaged ({first_line(error)}). Choose another --out."
        ) from error


def write_rounds(out: Path, rounds: list[Round]) -> None:
    write_text(out / ROUNDS, pydantic.TypeAdapter(list[Round]).dump_json(rounds).decode())


def remove_folders(out: Path, rounds: list[Round]) -> None:
    for old in rounds:
        for folder in (shards_of(out, old.number), run_of(out, old.number)):
            if folder.exists():
                shutil.rmtree(folder)
