"""Shuffles that are computed for any position alone, and never stored."""

import functools
import hashlib

import numpy as np

from codetune.arrays import Array, offsets
from codetune.draws import draw

FIRST_SHARDS = 8  # Those that a windowed shuffle needs for its first row.

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_ROUNDS = 8  # Of the Feistel network.
_FEWEST_BITS_IN_A_HALF = 4
_CACHED_LAPS = 4


def permute(positions: Array, size: int, key: str) -> Array:
    """Return where a shuffle of range(size) sends `positions`, by a Feistel network repeated until it is in range."""
    bits = (size - 1).bit_length()
    half = max((bits + 1) // 2, _FEWEST_BITS_IN_A_HALF)  # The bits in each half of a value.
    low = np.uint64((1 << half) - 1)
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")[:_ROUNDS]
    values: Array = positions.astype(np.uint64)
    outside: Array = np.arange(len(values))
    while len(outside):
        left: Array = values[outside] >> half
        right: Array = values[outside] & low
        for round_key in round_keys:
            # The round function multiplies and shifts, with constants from SplitMix64.
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> 32) & low)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


class WindowedShuffle:
    """Shuffles a folder so that only a sliding window of its shards is needed at once, as Mosaic's streaming does.

    Each shard's shuffled rows are cut into `window` slices. A round has the first slice of a
    new shard, the second of the one before, and so on, all shuffled together. So the mix of shards changes gradually.

    A lap is one pass over the folder, and has its own order of shards. A shard's place is its index in that order,
    and round n brings in the shard at place n. A shard is live while the rounds take slices of it.
    """

    def __init__(self, shard_rows: list[int], window: int, key: str) -> None:
        self.shard_rows = shard_rows
        self.window = window
        self.key = key
        self.shards = functools.lru_cache(_CACHED_LAPS)(self._spread_shards)
        self._rows_of = functools.lru_cache(2 * window)(self._shuffled_rows)
        self._sizes = functools.lru_cache(_CACHED_LAPS)(lambda lap: np.array(shard_rows)[self.shards(lap)])
        self._round_starts = functools.lru_cache(_CACHED_LAPS)(self._starts_of_rounds)

    def rows(self, lap: int, positions: Array) -> Array:
        """Return the rows at these positions of a pass over the folder."""
        shards = self.shards(lap)
        starts = offsets(np.array(self.shard_rows))
        round_starts = self._round_starts(lap)
        rounds = np.searchsorted(round_starts, positions, side="right") - 1
        rows = np.empty_like(positions)
        for number in np.unique(rounds).tolist():
            live = np.arange(max(number - self.window + 1, 0), number + 1)
            # A round is the live shards' slices end to end. `firsts` says where each slice starts in its shard.
            firsts = self._taken_before(number, live, lap)
            slice_starts = offsets(self._taken_before(number + 1, live, lap) - firsts)
            round_size = int(slice_starts[-1])
            chosen = np.flatnonzero(rounds == number)
            unshuffled = positions[chosen] - round_starts[number]
            in_round = permute(unshuffled, round_size, f"{self.key} {lap} round {number}")
            slices = np.searchsorted(slice_starts, in_round, side="right") - 1
            for index in np.unique(slices).tolist():
                is_in_slice = slices == index
                shard = int(shards[live[index]])
                in_shard = firsts[index] + in_round[is_in_slice] - slice_starts[index]
                rows[chosen[is_in_slice]] = starts[shard] + self._rows_of(lap, shard)[in_shard]
        return rows

    def live_at(self, draw: int) -> range:
        """Return the places of the shards that are live at the `draw`-th row drawn. Both count on through the laps."""
        lap, position = divmod(draw, sum(self.shard_rows))
        number = int(np.searchsorted(self._round_starts(lap), position, side="right")) - 1
        passed = lap * len(self.shard_rows)
        return range(passed + max(number - self.window + 1, 0), passed + number + 1)

    def shard_at(self, place: int) -> int:
        lap, place = divmod(place, len(self.shard_rows))
        return int(self.shards(lap)[place])

    def _spread_shards(self, lap: int) -> Array:
        """Order the shards in steps of the golden ratio, so that any window of them covers the source evenly.

        Shards follow the source, where like lies beside like. A random window would often hold too much of one kind.
        """
        start = draw(0, self.key, str(lap).encode())  # The key already holds the seed.
        points = (start + _GOLDEN_RATIO * np.arange(len(self.shard_rows))) % 1
        return np.asarray(points.argsort(kind="stable").argsort(kind="stable"))

    def _shuffled_rows(self, lap: int, shard: int) -> Array:
        count = self.shard_rows[shard]
        return permute(np.arange(count), count, f"{self.key} {lap} shard {shard}")

    def _starts_of_rounds(self, lap: int) -> Array:
        """Return the position in the lap at which each round starts, and last the lap's length."""
        places = np.arange(len(self.shard_rows))
        rows = offsets(self._sizes(lap))
        starts = []
        for number in range(len(places) + 1):
            oldest = max(number - self.window, 0)  # The shards before this place are used up.
            starts.append(rows[oldest] + self._taken_before(number, places[oldest:number], lap).sum())
        return np.array(starts)

    def _taken_before(self, number: int, places: Array, lap: int) -> Array:
        """Return how many rows the rounds before round `number` have taken from each of the shards at `places`.

        The first rounds are joined, and so are the last, so that no step comes from one shard alone.
        """
        rows = self._sizes(lap)[places]
        if number >= len(self.shard_rows):
            return np.asarray(rows)
        if number < min(self.window, FIRST_SHARDS):
            return np.zeros_like(rows)
        return np.asarray(rows * np.clip(number - places, 0, self.window) // self.window)
