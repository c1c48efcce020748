"""NumPy arrays of sequences that lie end to end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def offsets(lengths: Array) -> Array:
    """Offsets for `lengths`: 0, then each running total."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def joined(values: Array, starts: Array, lengths: Array) -> Array:
    return np.concatenate([values[s : s + n] for s, n in zip(starts.tolist(), lengths.tolist(), strict=True)])
