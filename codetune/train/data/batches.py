"""Rows to batches: tokens end to end, with the length of each piece and the target of each position."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from codetune.arrays import Array, joined, offsets
from codetune.shards.reader import Row, SplitReader
from codetune.train.data.order import Order

IGNORED = -100

_ROWS_AT_ONCE = 4096  # The order is computed for about this many rows at a time.
# Short pieces cost little attention, and do not switch a rotary embedding to its long form.
_LONGEST_PADDING = 256


@dataclass(frozen=True)
class Batch:
    tokens: Array
    labels: Array  # As transformers has them: a position's own token, or IGNORED if it is not a target.
    piece_lengths: Array
    row_lengths: Array
    is_filler: bool = False  # Keeps a rank with no rows in step with the others, and counts for nothing.

    @property
    def positions(self) -> Array:
        starts: Array = np.repeat(offsets(self.piece_lengths)[:-1], self.piece_lengths)
        return np.asarray(np.arange(len(self.tokens)) - starts)

    @property
    def trained(self) -> int:
        return 0 if self.is_filler else int(np.count_nonzero(self.labels != IGNORED))

    @property
    def size(self) -> int:
        return 0 if self.is_filler else len(self.tokens)

    def unpacked(self, most_tokens: int) -> list["Batch"]:
        """Split the batch into batches in which each piece is a row of its own.

        Rows will be padded to the longest of their batch, so pieces of similar length are grouped. A batch holds at
        most `most_tokens` with that padding, unless a single piece is longer.
        """
        lengths = self.piece_lengths
        starts = offsets(lengths)

        def fits(piece: int, group: list[int]) -> bool:
            longest = lengths[group[0]]
            padded_tokens = (len(group) + 1) * longest
            is_mostly_padding = 2 * lengths[piece] < longest
            return bool(padded_tokens <= most_tokens and not is_mostly_padding)

        groups: list[list[int]] = []
        longest_first = np.argsort(-lengths, kind="stable").tolist()
        for piece in longest_first:
            if groups and fits(piece, groups[-1]):
                groups[-1].append(piece)
            else:
                groups.append([piece])
        batches = []
        for group in groups:
            tokens = joined(self.tokens, starts[group], lengths[group])
            labels = joined(self.labels, starts[group], lengths[group])
            batches.append(Batch(tokens, labels, lengths[group], lengths[group], self.is_filler))
        return batches

    def filled(self, rows: int, length: int) -> "Batch":
        """Return the batch padded to `rows` rows of `length`. The padding is pieces of its own, with no target."""
        lengths = np.pad(self.row_lengths, (0, rows - len(self.row_lengths)))
        # For each position, how far it lies past the end of its row's tokens. It is negative on a real token.
        beyond = (np.arange(length) - lengths[:, None]).ravel()
        real = np.flatnonzero(beyond < 0)
        tokens = np.zeros(len(beyond), np.int64)
        labels = np.full(len(beyond), IGNORED)
        tokens[real] = self.tokens
        labels[real] = self.labels
        padding_starts = np.flatnonzero((beyond >= 0) & (beyond % _LONGEST_PADDING == 0))
        real_starts = real[offsets(self.piece_lengths)[:-1]]
        piece_lengths = np.diff(np.union1d(real_starts, padding_starts), append=len(beyond))
        return Batch(tokens, labels, piece_lengths, np.full(rows, length), self.is_filler)


def make_batch(rows: Sequence[Row], cross_document_attention: bool) -> Batch:
    """Join rows end to end. Without rows, return a filler: one piece of two tokens, the fewest that have a target."""
    if not rows:
        return Batch(
            np.zeros(2, np.int64), np.array([IGNORED, 0]), np.array([2]), np.array([2]), is_filler=True
        )
    tokens = np.concatenate([row.tokens for row in rows], dtype=np.int64)
    row_lengths = np.array([len(row.tokens) for row in rows])
    if cross_document_attention:
        pieces = row_lengths
    else:
        pieces = np.concatenate([row.piece_lengths for row in rows], dtype=np.int64)
    labels = tokens.copy()
    piece_starts = pieces.cumsum() - pieces
    labels[piece_starts] = IGNORED  # Nothing comes before a piece's first token to predict it from.
    start = 0
    for row in rows:
        if row.mask is not None:
            labels[start : start + len(row.mask)][~row.mask] = IGNORED
        start += len(row.tokens)
    return Batch(tokens, labels, pieces, row_lengths)


@dataclass(frozen=True)
class Loader:
    """One rank's batches. Every rank gets the same number, whatever is left for it."""

    batch_size: int
    rank: int
    ranks: int
    cross_document_attention: bool

    def training(self, readers: list[SplitReader], order: Order, step: int) -> Iterator[Batch]:
        """Yield the batches from `step` on, without end."""
        accumulation = order.global_batch // (self.batch_size * self.ranks)
        steps_at_once = max(_ROWS_AT_ONCE // order.global_batch, 1)
        while True:
            for pairs in order.steps(step, steps_at_once):
                of_rank = pairs[self.rank :: self.ranks]
                for start in range(0, accumulation * self.batch_size, self.batch_size):
                    rows = [readers[folder][row] for folder, row in of_rank[start : start + self.batch_size]]
                    yield make_batch(rows, self.cross_document_attention)
                step += 1

    def validation(self, reader: SplitReader) -> Iterator[Batch]:
        at_once = self.batch_size * self.ranks
        for start in range(0, len(reader), at_once):
            numbers = range(start + self.rank, min(start + at_once, len(reader)), self.ranks)
            yield make_batch([reader[number] for number in numbers], self.cross_document_attention)
