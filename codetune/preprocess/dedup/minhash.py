"""Near dedup by MinHash and LSH, with BigCode's values: shingles of 5 words, and 25 bands of 10."""

import string
import zlib
from typing import NamedTuple, Self

import numpy as np

from codetune.arrays import Array, offsets
from codetune.encode.chat.messages import Conversation
from codetune.preprocess.dedup.exact import NONE, KeyIndex
from codetune.sources.document import Document

BANDS = 25
_ROWS = 10
_SHINGLE = 5
_MINIMA = 256  # Of each document. The bands take the first 250, and the sketch all.
_SEED = 0
THRESHOLD = 0.7
_LOOSE_THRESHOLD = 0.4  # One changed word takes a short text this far from its earlier version.
_MOST_COMPARED = 20_000

# The keys find candidates. The sketch, two bits of each minimum, then tells how alike they really are.
SIGNATURE = np.dtype([("keys", "<u4", BANDS), ("sketch", "<u8", 8)])

_PAIR_SHIFTS = np.arange(0, 64, 2, dtype=np.uint64)  # Where the pairs of bits lie in a word of the sketch.
_LOW_BIT_OF_PAIRS = np.uint64(0x5555555555555555)
_DIFFER_BY_CHANCE = 0.75  # The share of unequal minima whose two bits differ.

_SPACE = ord(" ")
_WORD = (string.ascii_letters + string.digits + "_").encode()
_ONLY_WORDS = bytes(byte if byte in _WORD or byte > 127 else _SPACE for byte in range(256))
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)  # Masks, by their number of bytes.
_MIX = np.uint64(0x9E3779B97F4A7C15)


def sign(documents: list[Document]) -> None:
    """Give each document its MinHash signature."""
    signatures = signatures_of([shingles_of(_own_text(document)) for document in documents])
    for document, signature in zip(documents, signatures, strict=True):
        document.signature = signature.tobytes()


def signatures_of(shingles: list[Array]) -> Array:
    """Return a SIGNATURE for each document, given the hashes of its shingles."""
    import rensa

    if not shingles:
        return np.empty(0, SIGNATURE)
    starts = offsets(np.array(list(map(len, shingles)))).astype(np.uint64)
    matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(
        np.concatenate(shingles), starts, _MINIMA, _SEED
    )
    minima = np.array(matrix.to_rows(), np.uint64)
    signatures = np.empty(len(shingles), SIGNATURE)
    bands = minima[:, : BANDS * _ROWS].reshape(-1, BANDS, _ROWS)
    band_hashes = _combined([bands[:, :, row] for row in range(_ROWS)])
    signatures["keys"] = band_hashes >> 32  # 32 bits for each band.
    # The sketch packs a two-bit hash of each minimum into 64-bit words.
    top_two_bits = _combined([minima]) >> 62
    pairs_by_word = top_two_bits.reshape(len(shingles), -1, len(_PAIR_SHIFTS))
    signatures["sketch"] = (pairs_by_word << _PAIR_SHIFTS).sum(axis=2)
    return signatures


def are_near(sketches: Array, others: Array) -> Array:
    """Tell which pairs of sketches are alike."""
    return np.asarray(_similarity(sketches, others) >= THRESHOLD)


def _similarity(sketches: Array, others: Array) -> Array:
    """Estimate Jaccard similarities. A quarter of the pairs of bits agree by chance, which is allowed for."""
    difference = sketches ^ others
    bit_for_each_differing_pair = (difference | difference >> 1) & _LOW_BIT_OF_PAIRS
    differing = np.bitwise_count(bit_for_each_differing_pair).sum(axis=-1)
    return np.asarray(1 - differing / _MINIMA / _DIFFER_BY_CHANCE)


def _own_text(document: Document) -> str:
    """Return the text to compare, without the system prompt and tools that unlike conversations may share."""
    if document.conversation is None:
        return document.text
    return Conversation(
        [message for message in document.conversation.messages if message["role"] != "system"]
    ).text()


def shingles_of(text: str) -> Array:
    """Return a hash of each run of five words."""
    data = text.encode()
    hashes = _word_hashes(data)
    if len(hashes) < _SHINGLE:  # Too few words for a run, so all but the whitespace is hashed as one.
        return np.array([zlib.crc32(b"".join(data.split()))], np.uint64)
    run_count = len(hashes) - _SHINGLE + 1
    return _combined([hashes[word : word + run_count] for word in range(_SHINGLE)])


def _word_hashes(data: bytes) -> Array:
    """Hash each word by its length and its first, middle and last eight bytes. They cover a word of up to 24 bytes."""
    padded = b" " + data.translate(_ONLY_WORDS) + b" " * 8
    is_word = np.frombuffer(padded, np.uint8) != _SPACE
    edges = np.flatnonzero(is_word[1:] != is_word[:-1]) + 1  # The words' starts and ends, by turns.
    starts = edges[::2]
    lengths = edges[1::2] - edges[::2]
    # An overlapping view, which reads the eight bytes from any position as one number.
    eight_bytes_at: Array = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)
    last_offset = np.maximum(lengths - 8, 0)
    mask = _FIRST_BYTES[np.minimum(lengths, 8)]  # Hides what follows a shorter word.
    parts = [eight_bytes_at[starts + offset] & mask for offset in (0, last_offset // 2, last_offset)]
    return _combined([*parts, lengths.astype(np.uint64)])


def _combined(parts: list[Array]) -> Array:
    """Mix several arrays of hashes into one."""
    total: Array = np.zeros_like(parts[0])
    for part in parts:
        total = (total ^ (total >> 29) ^ part) * _MIX
    return total


class NearIndex:
    """Locality-sensitive hashing: the bands propose pairs, and the sketches confirm them."""

    def __init__(self) -> None:
        self._index = KeyIndex(BANDS, np.uint32)
        self._sketches = np.empty((0, *SIGNATURE["sketch"].shape), np.uint64)  # By id.

    def admit(self, signatures: Array, ids: Array) -> Array:
        """Take documents in order and store those that are new. Return the first near copy of each, or NONE."""
        size = max(int(ids.max(initial=0)) + 1, len(self._sketches))
        # It grows in place, so that it is never held twice.
        self._sketches.resize((size, self._sketches.shape[1]), refcheck=False)
        self._sketches[ids] = signatures["sketch"]
        return self._index.admit(
            signatures["keys"], ids, lambda new, stored: are_near(self._sketches[new], self._sketches[stored])
        )


class NearSet(NamedTuple):
    """Documents that are known beforehand, in arrays that workers can map."""

    keys: Array  # For each band, sorted.
    ids: Array  # For each of those keys, the number of its document.
    sketches: Array  # By that number.

    @classmethod
    def of(cls, signatures: Array) -> Self:
        keys = np.empty((BANDS, len(signatures)), np.uint32)
        ids = np.empty_like(keys)
        for band, band_keys in enumerate(signatures["keys"].T):
            ids[band] = np.argsort(band_keys, kind="stable")
            keys[band] = band_keys[ids[band]]
        return cls(keys, ids, signatures["sketch"])

    def find(self, signatures: Array) -> Array:
        """Return, for each signature, the number of a near copy in this set, or NONE."""
        return KeyIndex.of_sorted(self.keys, self.ids).find(
            signatures["keys"],
            np.arange(len(signatures)),
            lambda new, stored: are_near(signatures["sketch"][new], self.sketches[stored]),
        )

    def most_alike(self, signature: Array) -> int:
        """Return the number of the closest document, even if it is too unlike for `find`, or else NONE.

        That takes a comparison with each one, so a large set gives NONE.
        """
        if not 0 < len(self.sketches) <= _MOST_COMPARED:
            return NONE
        similarities = _similarity(signature["sketch"], self.sketches)
        closest = int(similarities.argmax())
        return closest if similarities[closest] >= _LOOSE_THRESHOLD else NONE
