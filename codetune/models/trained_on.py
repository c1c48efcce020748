"""codetune_documents.bin, in a model's folder: short hashes of the contents and names of its training files."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from codetune.arrays import Array

DOCUMENTS = "codetune_documents.bin"
Names = tuple[int, ...]

_MOST = 200_000  # Of a larger corpus the lowest are kept, which still shows an overlap of many files.


def names_of(content_hash: str | None, repo: str | None, path: str | None) -> Names:
    """Return the hashes of a document's content and of its `repo/path`, in that order, as far as it has them."""
    names = [content_hash, f"{repo}/{path}" if repo and path else None]
    return tuple(xxhash.xxh3_64_intdigest(name.encode()) for name in names if name)


def surest_name(content_hash: str | None, repo: str | None, path: str | None) -> int | None:
    """Return the hash of a document's `repo/path` or, failing that, of its content, which others may share."""
    names = names_of(content_hash, repo, path)
    return names[-1] if names else None


def read_trained_on(folder: Path) -> Array:
    return np.fromfile(folder / DOCUMENTS, "<u8") if (folder / DOCUMENTS).exists() else np.empty(0, "<u8")


def write_trained_on(folder: Path, batches: Iterable[Array]) -> None:
    kept = np.empty(0, "<u8")
    for batch in batches:
        kept = np.union1d(kept, batch)[:_MOST]
    (folder / DOCUMENTS).write_bytes(kept.tobytes())


def count_trained_on(folder: Path, documents: list[Names]) -> int:
    known = set(read_trained_on(folder).tolist())
    return sum(not known.isdisjoint(names) for names in documents)
