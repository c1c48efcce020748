"""rounds.json: what each call of `codetune tune` planned and found. Round N has the folders shards-N and run-N."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydantic

from codetune.errors import CodetuneError, first_line
from codetune.files import write_text
from codetune.models.winner import ROUNDS
from codetune.preprocess.dedup.minhash import are_near, shingles_of, signatures_of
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
    hashes: frozenset[str]  # Of all the code that the source had, in this round and its parents.
    test: dict[str, tuple[int, ...]]  # A MinHash sketch of each held-out file, by every path that it has had.
    parents: tuple[int, ...]  # The rounds that its model goes on from, the oldest first.
    length: dict[str, int] | None = None  # The run's steps and intervals, once they are settled.
    result: TuneResult | None = None
    is_kept: bool = True  # False if its model scored below its parent's.

    def changed_among(self, documents: list[Document]) -> list[Document]:
        return [document for document in documents if document.content_hash not in self.hashes]

    def held_out_among(self, documents: list[Document]) -> list[Document]:
        """Return the files of the test. One that has moved is known by its likeness."""
        paths = {document.location for document in documents}
        moved = [sketch for path, sketch in self.test.items() if path not in paths]
        held_out = set(self.test)
        if moved:
            for path, sketch in sketches_of(documents).items():
                if are_near(np.array(sketch, np.uint64), np.array(moved, np.uint64)).any():
                    held_out.add(path)
        return [document for document in documents if document.location in held_out]


def sketches_of(documents: list[Document]) -> dict[str, tuple[int, ...]]:
    sketches = signatures_of([shingles_of(document.text) for document in documents])["sketch"].tolist()
    return {document.location: tuple(sketch) for document, sketch in zip(documents, sketches, strict=True)}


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
