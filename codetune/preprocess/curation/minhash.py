"""A document's MinHash signature, with BigCode's values: shingles of 5 words, and 25 bands of 10."""

import string
import zlib

import numpy as np

from codetune.preprocess.document import Conversation, Document
from codetune.shards.rows import Array, ends

BANDS, _ROWS, _SHINGLE = 25, 10, 5
THRESHOLD = 0.7

# The keys find candidates. The sketch, two bits of each minimum, then tells how alike they really are.
SIGNATURE = np.dtype([("keys", "<u4", BANDS), ("sketch", "<u8", 8)])

_WORD = (string.ascii_letters + string.digits + "_").encode()
_ONLY_WORDS = bytes(byte if byte in _WORD or byte > 127 else 32 for byte in range(256))
_MIX = np.uint64(0x9E3779B97F4A7C15)


def sign(documents: list[Document]) -> None:
    import rensa

    if not documents:
        return
    shingles = [_shingles(_own_text(document)) for document in documents]
    offsets = ends(np.array(list(map(len, shingles)))).astype(np.uint64)
    matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(np.concatenate(shingles), offsets, 256, 0)
    minima = np.array(matrix.to_rows(), np.uint64)
    signatures = np.empty(len(documents), SIGNATURE)
    bands = minima[:, : BANDS * _ROWS].reshape(-1, BANDS, _ROWS)
    signatures["keys"] = _combined(list(bands.transpose(2, 0, 1))) >> 32
    bits = (_combined([minima]) >> 62).reshape(-1, 8, 32) << np.arange(0, 64, 2, dtype=np.uint64)
    signatures["sketch"] = bits.sum(axis=2)
    for document, signature in zip(documents, signatures, strict=True):
        document.signature = signature.tobytes()


def are_near(one: Array, other: Array) -> Array:
    """Compares sketches. A quarter of the pairs of bits agree by chance."""
    difference = one ^ other
    differing = np.bitwise_count((difference | difference >> 1) & np.uint64(0x5555555555555555)).sum(axis=-1)
    return np.asarray(1 - differing / 256 / 0.75 >= THRESHOLD)


def _own_text(document: Document) -> str:
    """Conversations that differ may share a long system prompt and a list of tools."""
    if document.conversation is None:
        return document.text
    return Conversation([m for m in document.conversation.messages if m["role"] != "system"]).text()


def _shingles(text: str) -> Array:
    data = text.encode()
    words = data.translate(_ONLY_WORDS).split()
    if len(words) < _SHINGLE:  # Too few to judge by, so the signs count too.
        words = data.split()
    hashes = np.fromiter(map(zlib.crc32, words), np.uint64, len(words))
    count = max(len(words) - _SHINGLE + 1, 1)
    return _combined([hashes[start : start + count] for start in range(min(_SHINGLE, len(words)))])


def _combined(parts: list[Array]) -> Array:
    total: Array = np.zeros_like(parts[0])
    for part in parts:
        total = (total ^ (total >> 29) ^ part) * _MIX
    return total
