"""Which rows each step trains on. The order is computed, not stored, so a step number is enough to resume."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from codetune.arrays import Array, offsets

_ROUNDS = 8


def permute(positions: Array, size: int, key: str) -> Array:
    """Return where a shuffle of range(size) sends `positions`, by a Feistel network repeated until it is in range."""
    half = max((size - 1).bit_length() + 1, 8) // 2
    low = np.uint64((1 << half) - 1)
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")[:_ROUNDS]
    values: Array = positions.astype(np.uint64)
    outside: Array = np.arange(len(values))
    while len(outside):
        left: Array = values[outside] >> half
        right: Array = values[outside] & low
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> 32) & low)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def draws_per_epoch(rows: Sequence[int], tokens: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Return the rows that an epoch draws from each folder, which by default is each row once.

    With weights, an epoch has as many tokens as all folders together, shared by weight.
    """
    if not weights:
        return list(rows)
    shares = [weight / sum(weights) * sum(tokens) for weight in weights]
    return [
        max(round(share / its_tokens * count), 1)
        for share, its_tokens, count in zip(shares, tokens, rows, strict=True)
    ]


@dataclass(frozen=True)
class Order:
    rows: list[int]  # In each folder.
    draws: list[int]  # From each folder, in one epoch.
    global_batch: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(self.draws) / self.global_batch)

    def rows_before(self, step: int) -> int:
        epoch, step = divmod(step, self.steps_per_epoch)
        return epoch * sum(self.draws) + step * self.global_batch

    def steps(self, first: int, most: int) -> list[list[tuple[int, int]]]:
        """Return the (folder, row) pairs of up to `most` steps within one epoch. An epoch's last step may be short."""
        epoch, first = divmod(first, self.steps_per_epoch)
        total = sum(self.draws)
        starts = offsets(np.array(self.draws))
        positions = np.arange(first * self.global_batch, min((first + most) * self.global_batch, total))
        slots = permute(positions, total, f"{self.seed} epoch {epoch}")
        folders = np.searchsorted(starts, slots, side="right") - 1
        rows = np.empty_like(slots)
        for folder, (size, draws) in enumerate(zip(self.rows, self.draws, strict=True)):
            # Draws count on through the epochs, so a folder is seen whole before any row of it comes again.
            drawn = np.flatnonzero(folders == folder)
            laps, offsets_in_lap = np.divmod(epoch * draws + slots[drawn] - starts[folder], size)
            for lap in np.unique(laps).tolist():
                rows[drawn[laps == lap]] = permute(
                    offsets_in_lap[laps == lap], size, f"{self.seed} folder {folder} {lap}"
                )
        pairs = list(zip(folders.tolist(), rows.tolist(), strict=True))
        return [pairs[start : start + self.global_batch] for start in range(0, len(pairs), self.global_batch)]
