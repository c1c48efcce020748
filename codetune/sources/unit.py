"""A source as a sequence of units of work. Their bounds depend on the source alone, not on the workers."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from codetune.errors import CodetuneError
from codetune.shards import manifest
from codetune.sources.document import Document
from codetune.units import size_text

UNIT_BYTES = 4 << 20  # A unit's text is small enough to share work evenly and to lose little to a fault.
UNIT_DOCUMENTS = 8192
MAX_UNIT_BYTES = 400_000_000  # Parquet stores a repeated value once, so its sizes are no guarantee.
_SAMPLED_UNITS = 3  # From each source, at least; at most twice as many.
_SECONDS_TO_LOOK = 3


class Layout(NamedTuple):
    kind: str  # "code", "gaps" or "conversations".
    note: str = ""  # Which columns are read, for the user to check.


@dataclass(frozen=True)
class Chunk:
    """A part of a file or folder. `read` is pickled and called in a worker."""

    read: Callable[[], Iterable[Document]]
    size: int  # As stored, for progress.
    layout: Layout | None  # None if it could not be read.


@dataclass(frozen=True)
class Unit:
    source: str
    held_out: bool
    chunk: Chunk

    @property
    def size(self) -> int:
        return self.chunk.size

    def documents(self) -> list[Document]:
        documents = []
        size = 0
        for document in self.chunk.read():
            document.source = self.source
            documents.append(document)
            size += len(document.text)
            if size > MAX_UNIT_BYTES:
                raise CodetuneError(
                    f"The row group at {document.location} expands to over {size_text(MAX_UNIT_BYTES)}. "
                    "If it is sound, save it with smaller row groups."
                )
        return documents


@dataclass(frozen=True)
class Sample:
    """What a source's first unit shows of it."""

    note: str = ""
    documents_per_byte: float = 0.0
    characters_per_byte: float = 0.0
    python_share: float = 0.0  # The share of the characters that are Python.
    long_document: int = 0  # The characters that 95% of the documents stay within.
    has_paths: bool = False  # Whether most documents have a path that no other has.


@dataclass(frozen=True)
class Source:
    description: manifest.SourceInfo
    size: int
    chunks: Callable[[], Iterator[Chunk]]
    has_splits: bool
    has_text: bool  # Whether any of its files has an encoding.
    holds_records: bool = True
    is_folder: bool = False  # On this machine.
    is_on_the_hub: bool = False
    code_files: tuple[str, ...] = ()  # Their names in the order of reading, if each file is a document.
    kind: str = "code"  # This and the sample are taken from its first unit.
    sample: Sample = Sample()

    @property
    def documents(self) -> float:
        """Estimate how many documents the source holds."""
        return self.size * self.sample.documents_per_byte

    @property
    def characters(self) -> float:
        """Estimate the length of all its text."""
        return self.size * self.sample.characters_per_byte

    def units(self) -> Iterator[Unit]:
        for chunk in self.chunks():
            if chunk.layout and chunk.layout.kind != self.kind:
                raise CodetuneError(
                    f"{self.description.name} has {chunk.layout.kind} where the rest is {self.kind}. "
                    "Make a folder of each, and mix them with `codetune train --shards A --shards B`."
                )
            yield Unit(self.description.name, held_out=self.description.split == "validation", chunk=chunk)

    def spread_units(self, limit: int | None) -> list[Unit]:
        """Return a few units, evenly spaced over those that can be listed in a few seconds or up to `limit` documents.

        The total is unknown in advance, so whenever too many are held, half are dropped and the spacing doubles.
        """
        units: list[Unit] = []
        step = 1
        documents_seen = 0.0
        deadline = time.monotonic() + _SECONDS_TO_LOOK
        for number, unit in enumerate(self.units()):
            if number % step == 0:
                units.append(unit)
            if len(units) > 2 * _SAMPLED_UNITS:
                units = units[::2]
                step *= 2
            documents_seen += unit.size * self.sample.documents_per_byte
            if time.monotonic() > deadline or (limit and documents_seen >= limit):
                break
        return units


def preloaded_chunk(documents: list[Document], size: int, layout: Layout | None) -> Chunk:
    """Return a chunk that carries its documents, for a file that can only be read from its start."""
    return Chunk(partial(list, documents), size, layout)


def in_chunks(documents: Iterator[Document], layout: Layout, position: Callable[[], int]) -> Iterator[Chunk]:
    """Group documents into chunks. `position` gives the stored bytes that have been read so far."""
    batch: list[Document] = []
    size = 0
    reported = 0
    for document in documents:
        batch.append(document)
        size += len(document.text)
        if size >= UNIT_BYTES or len(batch) >= UNIT_DOCUMENTS:
            yield preloaded_chunk(batch, position() - reported, layout)
            batch = []
            size = 0
            reported = position()
    if batch:
        yield preloaded_chunk(batch, position() - reported, layout)
