"""Which rows each step trains on. The order is computed, not stored, so a step number is enough to resume."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from codetune.arrays import Array, containing, offsets
from codetune.train.data.shuffles import WindowedShuffle, permute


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
    windowed: dict[int, WindowedShuffle] = field(default_factory=dict)  # For each folder that is streamed.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(self.draws) / self.global_batch)

    def rows_before(self, step: int) -> int:
        epoch, step = divmod(step, self.steps_per_epoch)
        return epoch * sum(self.draws) + step * self.global_batch

    def steps(self, first: int, most: int) -> list[list[tuple[int, int]]]:
        """Return the (folder, row) pairs of each of up to `most` steps, from step `first` to its epoch's end at most.

        An epoch's last step may be short.
        """
        epoch, in_epoch = divmod(first, self.steps_per_epoch)
        end = min((in_epoch + most) * self.global_batch, sum(self.draws))
        positions = np.arange(in_epoch * self.global_batch, end)
        folders, numbers = self._interleaved(positions) if self.windowed else self._mixed(positions, epoch)
        rows = np.empty_like(positions)
        for folder, (size, draws) in enumerate(zip(self.rows, self.draws, strict=True)):
            # A lap is one shuffled pass over a folder. With weights, a lap may span epochs: if an epoch draws 60 of
            # 100 rows, the second takes the other 40 before it starts a new lap.
            drawn = np.flatnonzero(folders == folder)
            laps, offsets_in_lap = np.divmod(epoch * draws + numbers[drawn], size)
            for lap in np.unique(laps).tolist():
                in_lap = offsets_in_lap[laps == lap]
                if folder in self.windowed:
                    rows[drawn[laps == lap]] = self.windowed[folder].rows(lap, in_lap)
                else:
                    rows[drawn[laps == lap]] = permute(in_lap, size, f"{self.seed} folder {folder} {lap}")
        pairs = list(zip(folders.tolist(), rows.tolist(), strict=True))
        return [pairs[start : start + self.global_batch] for start in range(0, len(pairs), self.global_batch)]

    def draws_before(self, step: int, folder: int) -> int:
        """Return how many rows an order that streams has drawn from a folder before a step."""
        epoch, in_epoch = divmod(step, self.steps_per_epoch)
        position = np.array([in_epoch * self.global_batch])
        return epoch * self.draws[folder] + int(self._counts(position)[folder][0])

    def _mixed(self, positions: Array, epoch: int) -> tuple[Array, Array]:
        """Return each position's folder, and its number among that folder's draws in the epoch, both at random."""
        starts = offsets(np.array(self.draws))
        slots = permute(positions, sum(self.draws), f"{self.seed} epoch {epoch}")
        folders = containing(slots, starts)
        return folders, slots - starts[folders]

    def _interleaved(self, positions: Array) -> tuple[Array, Array]:
        """Return each position's folder and its number among that folder's draws, in order, as streaming needs."""
        before = self._counts(positions)
        folders = (self._counts(positions + 1) - before).argmax(axis=0)  # The one whose count goes up.
        return folders, before[folders, np.arange(len(positions))]

    def _counts(self, positions: Array) -> Array:
        """Return how many of an epoch's draws each folder has had before each position, indexed [folder, position].

        The first folder takes its even share of the positions, the next its share of those that are left, and so on.
        """
        counts = []
        total = sum(self.draws)
        for draws in self.draws:
            counts.append(positions * draws // total)
            positions = positions - counts[-1]
            total -= draws
        return np.array(counts)
