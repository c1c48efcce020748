"""Phase three, in a worker: packs a window of kept documents into one shard."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from codetune.arrays import Array, joined, offsets
from codetune.buckets import AnyPath, RemotePath
from codetune.files import sha256_of
from codetune.preprocess.execution.scratch import WorkerContext, read_checked, write_array, write_checked
from codetune.preprocess.execution.workers import Task, Workers
from codetune.preprocess.phases.bin_packing import concat_cuts, pack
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


class _Spans(NamedTuple):
    """Where some documents lie among the tokens of their unit."""

    unit: int
    starts: Array
    lengths: Array


def units_to_redo(context: WorkerContext, plan: CorpusPlan, windows: list[ShardWindow]) -> set[int]:
    """Forget an earlier attempt's shards that are not whole, and return the units whose tokens are needed but gone."""
    scratch = context.scratch
    finished = scratch.finished()
    needed: set[int] = set()
    for window in windows:
        note = scratch.packed(window.split, window.number)
        is_noted = {note, scratch.placements(window.split, window.number)} <= finished
        if not (is_noted and _is_whole(context, _shard_of(context, window))):
            if note in finished:
                note.unlink()
            needed.update(np.unique(units_of(window.ids, plan.unit_starts)).tolist())
    parts = (scratch.tokens, scratch.mask) if context.kind != "code" else (scratch.tokens,)
    return {unit for unit in needed if not all(part(unit) in finished for part in parts)}


def _is_whole(context: WorkerContext, shard: Shard) -> bool:
    for folder in (context.scratch.staged, context.out):
        file = folder / shard.path
        if file.exists():
            # Only the staged object is sure to be this run's.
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

    The windows of validation must come first, because its documents lie in all units.
    """
    scratch = context.scratch
    shards = []
    freed = 0
    total = int(plan.tokens[plan.fates <= VALIDATION].sum(dtype=np.int64))
    done = 0

    finished = scratch.finished()

    def task(window: ShardWindow) -> Task:
        is_packed = scratch.packed(window.split, window.number) in finished
        return None if is_packed else partial(pack_window, context, window, plan.unit_starts)

    tasks = ((window, task(window)) for window in windows)
    for window, _ in workers.in_order(tasks):
        shards.append(_shard_of(context, window))
        if window.split == "train" and window.places is None:
            current = int(units_of(window.ids[-1:], plan.unit_starts)[0])
            for unit in range(freed, current):
                for path in finished & {scratch.tokens(unit), scratch.mask(unit)}:
                    path.unlink(missing_ok=True)
            freed = current
        done += shards[-1].tokens
        on_progress(Progress("Packing", done, total, "tokens"))
    return shards


def pack_window(context: WorkerContext, window: ShardWindow, unit_starts: Array) -> None:
    settings = context.recipe.packing
    staged = context.scratch.staged
    if window.places is None:
        sequences = _gather(context, window.ids, unit_starts)
        shard, placements = write_sequences(
            staged, window, sequences, settings.seq_length, settings.packing, context.bos
        )
    else:
        files = list(read_files(context.scratch, window.places, token_type(context.vocab_size)))
        pieces = list(joined_files(window.ids, files, settings.seq_length, context.eos))
        shard, placements = write_shared_pieces(staged, window, pieces, settings.seq_length, settings.packing)
        placements = placements[np.argsort(placements["id"], kind="stable")]
    write_array(context.scratch.placements(window.split, window.number), placements)
    write_checked(context.scratch.packed(window.split, window.number), shard.model_dump_json().encode())


def units_of(ids: Array, unit_starts: Array) -> Array:
    return np.searchsorted(unit_starts, ids, side="right") - 1


def write_sequences(
    folder: AnyPath,
    window: ShardWindow,
    sequences: Sequences,
    seq_length: int,
    mode: str,
    bos: tuple[int, ...],
) -> tuple[Shard, Array]:
    """Pack and write a shard, and return it with where each piece went."""
    if bos and mode == "concat":  # In the other modes, the map phase has given each piece its BOS.
        cuts = concat_cuts(sequences.lengths, len(bos), seq_length)
        added = np.bincount(
            units_of(cuts, offsets(sequences.lengths)), minlength=len(sequences.lengths)
        ) * len(bos)
        with_bos = np.insert(sequences.tokens, np.repeat(cuts, len(bos)), np.tile(bos, len(cuts)))
        sequences = sequences._replace(tokens=with_bos, lengths=sequences.lengths + added)
    tokens = sequences.tokens
    mask = sequences.mask
    pieces = pack(sequences.lengths, seq_length, mode)
    order = np.argsort(pieces.rows, kind="stable")
    lengths = pieces.lengths[order]
    sources = offsets(pieces.lengths)[order]
    piece_ends = offsets(np.bincount(pieces.rows))
    token_ends = offsets(lengths)

    def batches() -> Iterator[Rows]:
        step = max(BATCH_TOKENS // seq_length, 1)
        for first_row in range(0, len(piece_ends) - 1, step):
            cuts = piece_ends[first_row : first_row + step + 1]
            of_batch = slice(cuts[0], cuts[-1])
            yield Rows(
                tokens=joined(tokens, sources[of_batch], lengths[of_batch]),
                row_ends=token_ends[cuts] - token_ends[cuts[0]],
                piece_lengths=lengths[of_batch],
                piece_ends=cuts - cuts[0],
                mask=None if mask is None else joined(mask, sources[of_batch], lengths[of_batch]),
            )

    path = shard_path(window.split, window.number)
    shard = write_shard(folder, path, schema(tokens.dtype, mask is not None), batches())
    placements = np.zeros(len(order), PLACEMENT)
    placements["shard"] = window.number
    placements["row"] = pieces.rows
    placements["length"] = pieces.lengths
    placements["start"][order] = token_ends[:-1] - token_ends[piece_ends[pieces.rows[order]]]
    placements["id"] = sequences.owners[units_of(offsets(pieces.lengths)[:-1], offsets(sequences.lengths))]
    return shard, placements


def write_shared_pieces(
    folder: AnyPath, window: ShardWindow, pieces: list[list[Part]], seq_length: int, mode: str
) -> tuple[Shard, Array]:
    """Write a shard whose pieces hold several documents, and return it with where each of their parts went."""
    parts = [part for piece in pieces for part in piece]
    counts = np.array(list(map(len, pieces)))
    lengths = np.array([len(tokens) for _, tokens in parts])
    firsts = offsets(counts)[:-1]
    tokens = np.concatenate([tokens for _, tokens in parts])
    sequences = Sequences(tokens, None, np.add.reduceat(lengths, firsts), np.arange(len(pieces)))
    shard, whole = write_sequences(folder, window, sequences, seq_length, mode, ())
    placements = np.repeat(whole, counts)
    starts = offsets(lengths)[:-1]
    placements["start"] += (starts - np.repeat(starts[firsts], counts)).astype(np.uint32)
    placements["id"] = [number for number, _ in parts]
    placements["length"] = lengths
    return shard, placements


def _gather(context: WorkerContext, ids: Array, unit_starts: Array) -> Sequences:
    """Read the tokens of these documents from their units' scratch files."""
    units = units_of(ids, unit_starts)
    spans: list[_Spans] = []
    lengths = []
    owners = []
    for unit in np.unique(units).tolist():
        unit_ids = ids[slice(*np.searchsorted(units, [unit, unit + 1]))]
        records = context.scratch.read_records(unit)
        rows = unit_ids - unit_starts[unit]
        sizes = records["tokens"].to_numpy()
        sequences = records["lengths"].take(rows)
        spans.append(_Spans(unit, offsets(sizes)[rows], sizes[rows]))
        lengths.append(pc.list_flatten(sequences).to_numpy())
        owners.append(np.repeat(unit_ids, pc.list_value_length(sequences).to_numpy()))
    tokens = _read(context.scratch.tokens, spans, token_type(context.vocab_size))
    mask = None if context.kind == "code" else _read(context.scratch.mask, spans, np.dtype(bool))
    return Sequences(tokens, mask, np.concatenate(lengths), np.concatenate(owners))


def _read(file_of: Callable[[int], AnyPath], spans: list[_Spans], dtype: np.dtype[Any]) -> Array:
    values = np.empty(sum(int(of_unit.lengths.sum()) for of_unit in spans), dtype)
    position = 0
    for of_unit in spans:
        stored = np.frombuffer(read_checked(file_of(of_unit.unit)), dtype)
        part = joined(stored, of_unit.starts, of_unit.lengths)
        values[position : position + len(part)] = part
        position += len(part)
    return values
