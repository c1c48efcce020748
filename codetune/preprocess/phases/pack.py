"""Phase three, in a worker: packs a window, which is the documents of one shard, into that shard.

The map phase has left the tokens in a scratch file for each unit, a portion of the source. A document has one or more
sequences, which are cut into pieces that fit a row. A placement says in which shard and row a piece went.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from codetune.arrays import Array, containing, joined, offsets
from codetune.buckets import AnyPath, RemotePath
from codetune.files import sha256_of
from codetune.preprocess.execution.scratch import WorkerContext, read_checked, write_array, write_checked
from codetune.preprocess.execution.workers import Task, Workers
from codetune.preprocess.phases.bin_packing import Pieces, concat_cuts, pack
from codetune.preprocess.phases.plan import VALIDATION, CorpusPlan, ShardWindow
from codetune.preprocess.phases.repositories import Part, joined_files, read_files
from codetune.progress import OnProgress, Progress
from codetune.shards.manifest import Shard
from codetune.shards.rows import Rows, schema, token_type
from codetune.shards.writer import BATCH_TOKENS, shard_path, write_shard

PLACEMENT = np.dtype([("id", "<i8"), ("shard", "<u4"), ("row", "<u4"), ("start", "<u4"), ("length", "<u4")])


class Sequences(NamedTuple):
    """Tokens and their mask end to end, with the length of each sequence and the id of its document."""

    tokens: Array
    mask: Array | None
    lengths: Array
    owners: Array


class _Layout(NamedTuple):
    """A shard's pieces in the order in which they are written, which is row by row."""

    order: Array  # The number that each has in the order of the tokens.
    sources: Array  # Where each starts among the tokens.
    lengths: Array
    row_bounds: Array  # The first piece of each row, and then the number of pieces.

    @classmethod
    def of(cls, pieces: Pieces) -> "_Layout":
        order = np.argsort(pieces.rows, kind="stable")
        return cls(
            order=order,
            sources=offsets(pieces.lengths)[order],
            lengths=pieces.lengths[order],
            row_bounds=offsets(np.bincount(pieces.rows)),
        )

    def starts_in_rows(self) -> Array:
        starts_in_shard = offsets(self.lengths)[:-1]
        first_piece_of_its_row = np.repeat(self.row_bounds[:-1], np.diff(self.row_bounds))
        return np.asarray(starts_in_shard - starts_in_shard[first_piece_of_its_row])


class _Spans(NamedTuple):
    """Where some documents lie among the tokens of their unit."""

    unit: int
    starts: Array
    lengths: Array


def units_to_redo(context: WorkerContext, plan: CorpusPlan, windows: list[ShardWindow]) -> set[int]:
    """On resuming, return the units to tokenize again: those of unfinished shards whose scratch files are gone.

    If a shard was noted as packed but is not whole, the note is deleted, so that the shard is packed again.
    """
    scratch = context.scratch
    finished = scratch.finished()
    needed: set[int] = set()
    for window in windows:
        note = scratch.packed(window.split, window.number)
        is_noted = {note, scratch.placements(window.split, window.number)} <= finished
        if not (is_noted and _is_whole(context, _shard_of(context, window))):
            if note in finished:
                note.unlink()
            needed.update(np.unique(containing(window.ids, plan.unit_starts)).tolist())
    unit_files = (scratch.tokens,) if context.kind == "code" else (scratch.tokens, scratch.mask)
    return {unit for unit in needed if not all(file_of(unit) in finished for file_of in unit_files)}


def _is_whole(context: WorkerContext, shard: Shard) -> bool:
    """Tell whether an earlier attempt's shard is staged, or already in its place, with the right bytes."""
    for folder in (context.scratch.staged, context.out):
        file = folder / shard.path
        if file.exists():
            # In a bucket, a staged file is sure to be this run's, so it is not downloaded to be hashed.
            is_trusted = isinstance(file, RemotePath) and folder == context.scratch.staged
            return is_trusted or sha256_of(file) == shard.sha256
    return False


def _shard_of(context: WorkerContext, window: ShardWindow) -> Shard:
    return Shard.model_validate_json(bytes(read_checked(context.scratch.packed(window.split, window.number))))


def pack_windows(
    context: WorkerContext,
    plan: CorpusPlan,
    windows: list[ShardWindow],
    workers: Workers,
    on_progress: OnProgress,
) -> list[Shard]:
    """Pack every window, and delete each unit's tokens once they are packed.

    Windows that an earlier attempt has packed are skipped. The validation windows must come first, because their
    documents lie in all units.
    """
    scratch = context.scratch
    shards = []
    first_unfreed = 0
    total = int(plan.tokens[plan.fates <= VALIDATION].sum(dtype=np.int64))  # Of both splits.
    done = 0
    finished = scratch.finished()

    def task(window: ShardWindow) -> Task:
        is_packed = scratch.packed(window.split, window.number) in finished
        return None if is_packed else partial(pack_window, context, window, plan.unit_starts)

    tasks = ((window, task(window)) for window in windows)
    for window, _ in workers.in_order(tasks):
        shards.append(_shard_of(context, window))
        follows_order_of_units = window.split == "train" and window.spans is None  # Not with --repo-context.
        if follows_order_of_units:
            last_unit = int(containing(window.ids[-1:], plan.unit_starts)[0])  # The next window may need it.
            for unit in range(first_unfreed, last_unit):
                for path in finished & {scratch.tokens(unit), scratch.mask(unit)}:
                    path.unlink(missing_ok=True)
            first_unfreed = last_unit
        done += shards[-1].tokens
        on_progress(Progress("Packing", done, total, "tokens"))
    return shards


def pack_window(context: WorkerContext, window: ShardWindow, unit_starts: Array) -> None:
    """Write a window's shard and its placements, and last the note that marks both as done."""
    settings = context.recipe.packing
    staged = context.scratch.staged
    if window.spans is None:
        sequences = _gather(context, window.ids, unit_starts)
        shard, placements = write_sequences(
            staged, window, sequences, settings.seq_length, settings.packing, context.bos
        )
    else:  # Only --repo-context gives a window spans.
        files = list(read_files(context.scratch, window.spans, token_type(context.vocab_size)))
        pieces = list(joined_files(window.ids, files, settings.seq_length, context.eos))
        shard, placements = write_shared_pieces(staged, window, pieces, settings.seq_length, settings.packing)
        placements = placements[np.argsort(placements["id"], kind="stable")]  # The ledger searches by id.
    write_array(context.scratch.placements(window.split, window.number), placements)
    write_checked(context.scratch.packed(window.split, window.number), shard.model_dump_json().encode())


def write_sequences(
    folder: AnyPath,
    window: ShardWindow,
    sequences: Sequences,
    seq_length: int,
    mode: str,
    bos: tuple[int, ...],
) -> tuple[Shard, Array]:
    """Pack and write a shard, and return it with the PLACEMENT of each piece. `mode` is that of --packing."""
    if bos and mode == "concat":  # In the other modes, the map phase has given each piece its BOS.
        sequences = _with_bos_at_cuts(sequences, bos, seq_length)
    pieces = pack(sequences.lengths, seq_length, mode)
    layout = _Layout.of(pieces)
    path = shard_path(window.split, window.number)
    columns = schema(sequences.tokens.dtype, sequences.mask is not None)
    shard = write_shard(folder, path, columns, _batches(sequences, layout, seq_length))

    piece_starts = offsets(pieces.lengths)[:-1]
    sequence_of_piece = containing(piece_starts, offsets(sequences.lengths))
    placements = np.zeros(len(piece_starts), PLACEMENT)
    placements["id"] = sequences.owners[sequence_of_piece]
    placements["shard"] = window.number
    placements["row"] = pieces.rows
    placements["start"][layout.order] = layout.starts_in_rows()
    placements["length"] = pieces.lengths
    return shard, placements


def _with_bos_at_cuts(sequences: Sequences, bos: tuple[int, ...], seq_length: int) -> Sequences:
    """Put a BOS at each place where a row's end will cut a sequence."""
    cuts = concat_cuts(sequences.lengths, len(bos), seq_length)
    sequence_of_cut = containing(cuts, offsets(sequences.lengths))
    cuts_in_each = np.bincount(sequence_of_cut, minlength=len(sequences.lengths))
    tokens = np.insert(sequences.tokens, np.repeat(cuts, len(bos)), np.tile(bos, len(cuts)))
    return sequences._replace(tokens=tokens, lengths=sequences.lengths + cuts_in_each * len(bos))


def _batches(sequences: Sequences, layout: _Layout, seq_length: int) -> Iterator[Rows]:
    """Yield a shard's rows a few at a time, so that its tokens are never held twice."""
    rows_at_once = max(BATCH_TOKENS // seq_length, 1)
    token_ends = offsets(layout.lengths)
    for first_row in range(0, len(layout.row_bounds) - 1, rows_at_once):
        bounds = layout.row_bounds[first_row : first_row + rows_at_once + 1]
        first_piece = bounds[0]
        end_piece = bounds[-1]
        sources = layout.sources[first_piece:end_piece]
        lengths = layout.lengths[first_piece:end_piece]
        yield Rows(
            tokens=joined(sequences.tokens, sources, lengths),
            row_ends=token_ends[bounds] - token_ends[first_piece],
            piece_lengths=lengths,
            piece_ends=bounds - first_piece,
            mask=None if sequences.mask is None else joined(sequences.mask, sources, lengths),
        )


def write_shared_pieces(
    folder: AnyPath, window: ShardWindow, pieces: list[list[Part]], seq_length: int, mode: str
) -> tuple[Shard, Array]:
    """Write a shard whose pieces each hold parts of several documents. Return it with the PLACEMENT of each part."""
    parts = [part for piece in pieces for part in piece]
    parts_in_each = np.array([len(piece) for piece in pieces])
    part_lengths = np.array([len(part.tokens) for part in parts])
    first_parts = offsets(parts_in_each)[:-1]
    sequences = Sequences(
        tokens=np.concatenate([part.tokens for part in parts]),
        mask=None,
        lengths=np.add.reduceat(part_lengths, first_parts),
        owners=np.arange(len(pieces)),
    )
    shard, of_pieces = write_sequences(folder, window, sequences, seq_length, mode, bos=())

    # Each part takes its piece's placement, narrowed to its own tokens.
    part_starts = offsets(part_lengths)[:-1]
    starts_in_pieces = part_starts - np.repeat(part_starts[first_parts], parts_in_each)
    placements = np.repeat(of_pieces, parts_in_each)
    placements["id"] = [part.id for part in parts]
    placements["start"] += starts_in_pieces.astype(np.uint32)
    placements["length"] = part_lengths
    return shard, placements


def _gather(context: WorkerContext, ids: Array, unit_starts: Array) -> Sequences:
    """Read the tokens of the documents with these sorted `ids`. `unit_starts` has the first id of each unit."""
    units = containing(ids, unit_starts)
    spans: list[_Spans] = []
    lengths = []
    owners = []
    for unit in np.unique(units).tolist():
        first, end = np.searchsorted(units, [unit, unit + 1])
        unit_ids = ids[first:end]
        records = context.scratch.read_records(unit)
        rows = unit_ids - unit_starts[unit]
        document_lengths = records["tokens"].to_numpy()
        sequence_lengths = records["lengths"].take(rows)  # A list for each document.
        spans.append(_Spans(unit, starts=offsets(document_lengths)[rows], lengths=document_lengths[rows]))
        lengths.append(pc.list_flatten(sequence_lengths).to_numpy())
        sequence_counts = pc.list_value_length(sequence_lengths).to_numpy()
        owners.append(np.repeat(unit_ids, sequence_counts))
    tokens = _read(context.scratch.tokens, spans, token_type(context.vocab_size))
    mask = None if context.kind == "code" else _read(context.scratch.mask, spans, np.dtype(bool))
    return Sequences(tokens, mask, np.concatenate(lengths), np.concatenate(owners))


def _read(file_of: Callable[[int], AnyPath], spans: list[_Spans], dtype: np.dtype[Any]) -> Array:
    """Return the values in these spans end to end. `file_of` gives the scratch file of a unit."""
    values = np.empty(sum(int(of_unit.lengths.sum()) for of_unit in spans), dtype)
    position = 0
    for of_unit in spans:
        stored = np.frombuffer(read_checked(file_of(of_unit.unit)), dtype)
        part = joined(stored, of_unit.starts, of_unit.lengths)
        values[position : position + len(part)] = part
        position += len(part)
    return values
