"""What every source comes down to: units of documents, cut by the source alone."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from codetune.errors import CodetuneError, first_line
from codetune.preprocess.document import Document
from codetune.shards import manifest

UNIT_BYTES = 4 << 20  # Of text. Small enough to share work evenly and to lose little to a fault.
UNIT_DOCUMENTS = 8192

_PAUSES = (1, 3, 10, 30)


@dataclass(frozen=True)
class Chunk:
    """A part of a file or folder. `read` is pickled and called in a worker."""

    read: Callable[[], Iterable[Document]]
    size: int  # As stored, for progress.


@dataclass(frozen=True)
class Unit:
    source: str
    held_out: bool
    chunk: Chunk

    @property
    def size(self) -> int:
        return self.chunk.size

    def documents(self) -> list[Document]:
        for pause in _PAUSES:
            try:
                return list(self.chunk.read())
            except ConnectionError:
                time.sleep(pause)
        try:
            return list(self.chunk.read())
        except ConnectionError as error:
            raise CodetuneError(f"{first_line(error)}. Run the same command again to carry on.") from error


@dataclass(frozen=True)
class Source:
    description: manifest.Source
    size: int
    chunks: Callable[[], Iterator[Chunk]]
    holds_records: bool = True
    documents_per_byte: float = 0.0  # These two are measured on its first unit.
    characters_per_byte: float = 0.0

    def units(self) -> Iterator[Unit]:
        held_out = self.description.split == "validation"
        return (Unit(self.description.name, held_out, chunk) for chunk in self.chunks())


def fed(documents: list[Document], size: int) -> Chunk:
    """For a file that can only be read from its start: one reader hands the documents to the workers."""
    return Chunk(partial(list, documents), size)
