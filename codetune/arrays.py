"""NumPy arrays of sequences that lie end to end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def offsets(lengths: Array) -> Array:
    """Return 0, and then each running total of `lengths`."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def containing(positions: Array, starts: Array) -> Array:
    """Return the number of the sequence in which each position lies, given where the sequences start."""
    return np.searchsorted(starts, positions, side="right") - 1


def joined(values: Array, starts: Array, lengths: Array) -> Array:
    """Return the slices of `values` with these starts and lengths, end to end."""
    return np.concatenate(
        [
            values[start : start + length]
            for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)
        ]
    )
