"""What the folders of --previous hold: each text, and the split of each file.

Texts and file names are 62-bit hashes in a sorted array. The last two bits of each hold its standing: whether it was
trained on, held out, or dropped as a copy of either. A search finds the lowest standing, so the split in which a file
was really stored wins over the split of its copies.
"""

import posixpath
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import xxhash

from codetune.arrays import Array
from codetune.preprocess.dedup.exact import NONE
from codetune.preprocess.dedup.minhash import SIGNATURE, NearSet, are_near
from codetune.sources.document import ALWAYS, NEVER, Document

KNOWN = "known"
NEAR_KNOWN = "near_known"
# Added to the `changes` of a held-out document that is dropped as known, so that the next folder knows its split.
HELD_OUT = "held_out_before"

_STANDING_BITS = 0b11


class Standing(IntEnum):
    TRAINED = 0
    HELD_OUT = 1
    COPY_OF_HELD_OUT = 2
    COPY_OF_TRAINED = 3

    @property
    def is_held_out(self) -> bool:
        return self in (Standing.HELD_OUT, Standing.COPY_OF_HELD_OUT)


def text_key(content_hash: str) -> int:
    return int(content_hash[:16], 16) & ~_STANDING_BITS


def name_key(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode()) & ~_STANDING_BITS


def with_standing(key: int, standing: Standing) -> int:
    """Return a key as the index stores it, with the standing in the bits that a key leaves free."""
    return key | standing


def group_name(kind: str, repo: str | None, path: str | None) -> str:
    """Return what --hold-out-by hashes."""
    path = {"file": path, "folder": posixpath.dirname(path or ""), "repo": ""}[kind]
    return f"{repo or ''}\n{path}"


def file_keys(repo: str | None, path: str | None, source_location: str | None) -> list[int]:
    """Return the keys by which a file is known. `source_location` stays the same when its checkout is renamed."""
    names = [path and group_name("file", repo, path), source_location]
    return [name_key(name) for name in names if name]


def standing_of(keys: Array, key: int) -> Standing | None:
    """Return the lowest standing with which the sorted `keys` hold a key, or None if they lack it."""
    position = int(keys.searchsorted(np.uint64(key)))
    if position == len(keys) or int(keys[position]) & ~_STANDING_BITS != key:
        return None
    return Standing(int(keys[position]) & _STANDING_BITS)


@dataclass(frozen=True)
class PreviousIndex:
    keys: Array
    near: NearSet  # Of the held-out documents, and after them perhaps of the trained ones.
    is_held_out: Array  # For each of those.
    # With --dedup near: the file keys of those documents, sorted, and for each key the number of its document.
    # The stored documents that share a key with a file are that file's earlier versions.
    version_keys: Array
    version_numbers: Array

    def holds(self, content_hash: str) -> bool:
        return standing_of(self.keys, text_key(content_hash)) is not None

    def drop_if_stored(self, document: Document) -> str | None:
        """Return the reason to drop a document whose text is stored, and note its split on it. Else return None."""
        standing = standing_of(self.keys, text_key(str(document.content_hash)))
        if standing is None:
            return None
        self._mark_if_held_out(document, standing.is_held_out)
        return KNOWN

    def drop_near_copies(self, documents: list[Document]) -> None:
        """Drop the near copies of stored documents. A file that is like its own earlier version stays."""
        signatures = _signatures_of(documents)
        for document, signature, other in zip(documents, signatures, self.near.find(signatures), strict=True):
            if other != NONE and not self._is_like_its_earlier_version(document, signature["sketch"]):
                document.dropped = NEAR_KNOWN
                self._mark_if_held_out(document, bool(self.is_held_out[other]))

    def _is_like_its_earlier_version(self, document: Document, sketch: Array) -> bool:
        for key in map(np.uint64, _keys_of(document)):
            first = self.version_keys.searchsorted(key, "left")
            end = self.version_keys.searchsorted(key, "right")
            versions = self.version_numbers[first:end]
            if are_near(sketch, self.near.sketches[versions]).any():
                return True
        return False

    def place_near_copies(self, documents: list[Document]) -> None:
        """Give each document that resembles a stored one that one's split, unless it is known by its file name.

        Without a path, a looser likeness is enough. A document that is already fixed as held out stays so.
        """
        signatures = _signatures_of(documents)
        for document, signature, other in zip(documents, signatures, self.near.find(signatures), strict=True):
            if other == NONE and not document.path:
                other = self.near.most_alike(signature)
            if other == NONE or self._standing(document) is not None:  # A known name has already decided.
                continue
            if self.is_held_out[other]:
                document.validation_draw = ALWAYS
            elif document.validation_draw != ALWAYS:
                document.validation_draw = NEVER

    def was_trained(self, document: Document) -> bool:
        standing = self._standing(document)
        return standing is not None and not standing.is_held_out

    def must_be_held_out(self, document: Document, group: str | None) -> bool | None:
        """Tell whether the file, or else its --hold-out-by `group`, was held out. Return None if chance may decide.

        An unknown document with a redacted secret and no group is never held out. Stored texts were hashed before
        redaction, so it may have a trained copy that differs only in the secret.
        """
        standing = self._standing(document)
        if standing is None and group:
            standing = standing_of(self.keys, name_key(group))
        if standing is not None:
            return standing.is_held_out
        may_be_trained_copy = "secret_redacted" in document.changes and not group
        return False if may_be_trained_copy else None

    def _standing(self, document: Document) -> Standing | None:
        """Return the lowest standing of any of the file's names, whatever its text is now."""
        standings = [standing_of(self.keys, key) for key in _keys_of(document)]
        return min((standing for standing in standings if standing is not None), default=None)

    def _mark_if_held_out(self, document: Document, is_copy_of_held_out: bool) -> None:
        """Mark a dropped document as HELD_OUT if its file was held out or, for an unknown file, if its copy was."""
        standing = self._standing(document)
        is_held_out = is_copy_of_held_out if standing is None else standing.is_held_out
        if is_held_out:
            document.changes.append(HELD_OUT)


def _signatures_of(documents: list[Document]) -> Array:
    return np.frombuffer(b"".join(document.signature or b"" for document in documents), SIGNATURE)


def _keys_of(document: Document) -> list[int]:
    """Return the keys of the names under which an earlier folder may have stored this document."""
    if not document.path_in_source:  # It is a row of a data file.
        return file_keys(document.repo, document.path, source_location=None)
    keys = file_keys(document.repo, document.path, f"{document.source}/{document.location}")
    # An earlier run on `src/` alone stored src/a.py as source `src` and location `a.py`. Joined, they equal the path.
    as_source_and_location = name_key(str(document.path))
    return [*keys, as_source_and_location]
