"""Shuffles that are computed for any position alone, and never stored."""

import functools
import hashlib

import numpy as np

from codetune.arrays import Array, containing, offsets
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
        """`shard_rows` has the number of rows in each shard, and `key` seeds every shuffle."""
        self.shard_rows = shard_rows
        self._shard_starts = offsets(np.array(shard_rows))
        self.window = window
        self.key = key
        self.shards = functools.lru_cache(_CACHED_LAPS)(self._spread_shards)
        self._rows_of = functools.lru_cache(2 * window)(self._shuffled_rows)
        self._sizes = functools.lru_cache(_CACHED_LAPS)(lambda lap: np.array(shard_rows)[self.shards(lap)])
        self._round_starts = functools.lru_cache(_CACHED_LAPS)(self._starts_of_rounds)

    def rows(self, lap: int, positions: Array) -> Array:
        """Return the folder's row numbers at these positions of a lap."""
        round_starts = self._round_starts(lap)
        rounds = containing(positions, round_starts)
        rows = np.empty_like(positions)
        for number in np.unique(rounds).tolist():
            chosen = np.flatnonzero(rounds == number)
            rows[chosen] = self._rows_in_round(lap, number, positions[chosen] - round_starts[number])
        return rows

    def _rows_in_round(self, lap: int, number: int, positions: Array) -> Array:
        """Return the rows at these positions of round `number`: the live shards' slices, end to end, then shuffled."""
        live = np.arange(max(number - self.window + 1, 0), number + 1)
        already_taken = self._taken_before(number, live, lap)
        slice_starts = offsets(self._taken_before(number + 1, live, lap) - already_taken)
        shuffled = permute(positions, int(slice_starts[-1]), f"{self.key} {lap} round {number}")
        slices = containing(shuffled, slice_starts)
        rows = np.empty_like(positions)
        for index in np.unique(slices).tolist():
            is_in_slice = slices == index
            shard = int(self.shards(lap)[live[index]])
            in_shard = already_taken[index] + shuffled[is_in_slice] - slice_starts[index]
            rows[is_in_slice] = self._shard_starts[shard] + self._rows_of(lap, shard)[in_shard]
        return rows

    def live_at(self, draw: int) -> range:
        """Return the places of the shards that are live once the run has drawn `draw` rows from the folder.

        Here places go on counting from lap to lap: with 10 shards, the second lap starts at place 10.
        """
        lap, position = divmod(draw, sum(self.shard_rows))
        number = int(np.searchsorted(self._round_starts(lap), position, side="right")) - 1
        passed = lap * len(self.shard_rows)
        return range(passed + max(number - self.window + 1, 0), passed + number + 1)

    def shard_at(self, place: int) -> int:
        lap, place = divmod(place, len(self.shard_rows))
        return int(self.shards(lap)[place])

    def _spread_shards(self, lap: int) -> Array:
        """Order the shards in steps of the golden ratio, so that any window of them covers the source evenly.

        Neighbouring shards hold similar documents, so a random window would often hold too much of one kind.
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

        A round takes 1/window of each live shard, with two exceptions, so that no step comes from one shard alone:
        the first few rounds are empty and the next one catches up, and the lap's last round takes all that is left.
        """
        rows = self._sizes(lap)[places]
        if number >= len(self.shard_rows):
            return np.asarray(rows)
        if number < min(self.window, FIRST_SHARDS):
            return np.zeros_like(rows)
        return np.asarray(rows * np.clip(number - places, 0, self.window) // self.window)
