"""Cuts token sequences into pieces and gives each piece a row. Only lengths are handled here."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from codetune.arrays import Array, offsets


@dataclass(frozen=True)
class Pieces:
    """The pieces in the order of the tokens, which they cover without a gap. Within a row they keep that order."""

    lengths: Array
    rows: Array


def pack(lengths: Array, seq_length: int, mode: str) -> Pieces:
    """Pack sequences as --packing says: end to end, one piece to a row, or by best fit."""
    if mode == "concat":
        boundaries = offsets(lengths)
        cuts = np.union1d(boundaries, np.arange(0, boundaries[-1], seq_length))
        return Pieces(np.diff(cuts), cuts[:-1] // seq_length)
    piece_lengths = _cut(lengths.astype(np.int64), seq_length)
    rows = np.arange(len(piece_lengths)) if mode == "none" else _best_fit(piece_lengths, seq_length)
    return Pieces(piece_lengths, rows)


def pieces_with_bos(ids: Array, bos: Array, seq_length: int) -> list[Array]:
    """Cut a long document as `pack` would, and put a BOS before each piece, without which Gemma is ruined."""
    lengths = _cut(np.array([len(ids)]), seq_length - len(bos))
    return [np.concatenate([bos, piece]) for piece in np.split(ids, offsets(lengths)[1:-1])]


def concat_cuts(lengths: Array, bos_length: int, seq_length: int) -> Array:
    """Return where rows will end inside documents that are laid end to end, if a BOS is inserted at each such cut."""
    cuts = []
    position = seq_length  # Where the current row ends, counted without the inserted tokens.
    boundaries = offsets(lengths)
    while position < boundaries[-1]:
        is_inside = boundaries[np.searchsorted(boundaries, position)] != position
        if is_inside:
            cuts.append(position)
            position -= bos_length
        position += seq_length
    return np.array(cuts, np.int64)


def _cut(lengths: Array, seq_length: int) -> Array:
    """Return the lengths of the pieces: for each sequence, full rows and then a remainder."""
    counts = (lengths + seq_length - 1) // seq_length
    last = np.cumsum(counts) - 1  # The index of each sequence's last piece.
    pieces = np.full(counts.sum(), seq_length)
    pieces[last] = lengths - (counts - 1) * seq_length
    # A piece's first token is never a target, so an EOS that would stand alone takes a token from the piece before.
    alone = last[(pieces[last] == 1) & (counts > 1)]
    pieces[alone] += 1
    pieces[alone - 1] -= 1
    return pieces


def _best_fit(lengths: Array, seq_length: int) -> Array:
    """Return each piece's row. Longest first, each goes to the fullest row that has room for it."""
    rows = np.empty(len(lengths), np.int64)
    rows_with_room: defaultdict[int, list[int]] = defaultdict(list)  # By their number of free tokens.
    rooms: list[int] = []  # The numbers of free tokens that some row has, in order.
    opened = 0
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        position = bisect.bisect_left(rooms, length)
        if position == len(rooms):  # No row has room for it.
            row = opened
            room = seq_length
            opened += 1
        else:
            room = rooms[position]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[position]
        rows[piece] = row
        if left := room - length:
            if not rows_with_room[left]:
                bisect.insort(rooms, left)
            rows_with_room[left].append(row)
    # Number the rows by their first piece, so that a shard reads roughly in the order of the source.
    _, first_pieces = np.unique(rows, return_index=True)
    rows_in_order = np.argsort(first_pieces)
    new_number_of = np.argsort(rows_in_order)
    return np.asarray(new_number_of[rows])
