"""What the folders of --previous hold: each text, and each file's side of the split.

Texts and names are 63-bit hashes in sorted arrays. The last bit is set for validation, so where a name was on both
sides, a search finds training first.
"""

import posixpath
from dataclasses import dataclass

import numpy as np
import xxhash

from codetune.arrays import Array
from codetune.preprocess.dedup.exact import NONE
from codetune.preprocess.dedup.minhash import SIGNATURE, NearSet, are_near
from codetune.preprocess.document import Document

KNOWN, NEAR_KNOWN = "known", "near_known"
HELD_OUT = (
    "held_out_before"  # Among the changes of such a document, so that the next folder knows its side too.
)


def text_key(content_hash: str) -> int:
    return int(content_hash[:16], 16) & ~1


def name_key(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode()) & ~1


def group_name(kind: str, repo: str | None, path: str | None) -> str:
    """What --hold-out-by hashes."""
    path = {"file": path, "folder": posixpath.dirname(path or ""), "repo": ""}[kind]
    return f"{repo or ''}\n{path}"


def file_keys(repo: str | None, path: str | None, place: str | None) -> list[int]:
    """`place` is a source file's SOURCE/LOCATION. It stays when its checkout has another name, and folders of
    format 1 may count their paths from the source.
    """
    names = [path and group_name("file", repo, path), place]
    return [name_key(name) for name in names if name]


def side_of(keys: Array, key: int) -> bool | None:
    """Whether it is validation. None if it is not there."""
    place = int(keys.searchsorted(np.uint64(key)))
    found = int(keys[place]) ^ key if place < len(keys) else 2
    return bool(found) if found < 2 else None


@dataclass(frozen=True)
class Known:
    keys: Array
    near: NearSet  # Of the stored documents. This and the rest are empty without --dedup near.
    sides: Array  # Of each of those.
    names: Array  # Their file keys, sorted, and whose each is.
    owners: Array

    def drop_if_stored(self, document: Document) -> str | None:
        side = side_of(self.keys, text_key(str(document.content_hash)))
        return None if side is None else _dropped(document, KNOWN, side)

    def drop_near_copies(self, documents: list[Document]) -> None:
        """A file that is like its own earlier version stays."""
        signatures = np.frombuffer(b"".join(one.signature or b"" for one in documents), SIGNATURE)
        for document, signature, other in zip(documents, signatures, self.near.find(signatures), strict=True):
            if other == NONE:
                continue
            keys = np.array(_keys_of(document), np.uint64)
            spans = map(slice, self.names.searchsorted(keys), self.names.searchsorted(keys, "right"))
            versions = (self.near.sketches[self.owners[span]] for span in spans)
            if not any(are_near(signature["sketch"], sketches).any() for sketches in versions):
                document.dropped = _dropped(document, NEAR_KNOWN, bool(self.sides[other]))

    def was_trained(self, document: Document) -> bool:
        return any(side_of(self.keys, key) is False for key in _keys_of(document))

    def side(self, document: Document, group: str | None) -> bool | None:
        """Whether it must be validation. None if chance may decide."""
        if self.was_trained(document):
            return False
        for key in [*_keys_of(document), *([name_key(group)] if group else [])]:
            if (side := side_of(self.keys, key)) is not None:
                return side
        # Ledgers hash a text with its secrets, so a trained copy that had another cannot be told.
        return False if "secret_redacted" in document.changes and not group else None


def _keys_of(document: Document) -> list[int]:
    if not document.path_in_source:
        return file_keys(document.repo, document.path, None)
    own = file_keys(document.repo, document.path, f"{document.source}/{document.location}")
    return [
        *own,
        name_key(str(document.path)),
    ]  # An earlier source may have been the first folder of this path.


def _dropped(document: Document, reason: str, is_held_out: bool) -> str:
    document.changes += [HELD_OUT] * is_held_out
    return reason
