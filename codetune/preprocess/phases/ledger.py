"""Phase four, in a worker: joins the records, the plan and the pieces' positions into the ledger."""

import bisect
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codetune.arrays import Array
from codetune.buckets import AnyPath, on_this_machine
from codetune.preprocess import advice
from codetune.preprocess.dedup.exact import NONE
from codetune.preprocess.execution.scratch import WorkerContext, read_checked
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.phases.pack import PLACEMENT
from codetune.preprocess.phases.plan import FATES, VALIDATION, CorpusPlan, ShardWindow
from codetune.shards.ledger import PIECE, ledger_path, write_ledger
from codetune.shards.manifest import Savings
from codetune.shards.tally import Tally

log = logging.getLogger(__name__)

_DOCUMENTS_IN_A_FILE = 20_000
_UNREADABLE = (
    *("bad_record", "no_text", "undecodable", "too_large", "untokenizable", "spy_mismatch", "spy_unchecked"),
    *("bad_conversation", "no_prompt", "no_answer", "rejected_by_template", "media", "undesirable"),
    "lfs_pointer",
)
_CURES = {
    "undecodable": "They are not Unicode, so name their --encoding",
    "lfs_pointer": "They are Git LFS pointers, whose files `git lfs pull` fetches",
}


@dataclass(frozen=True)
class LedgerPart:
    number: int
    units: range
    first_id: int
    fates: Array
    duplicate_of: Array
    windows: list[tuple[str, int]]


@dataclass(frozen=True)
class LedgerTotals:
    tally: Tally
    stats: advice.CorpusStats
    savings: Counter[str]
    first_unreadable: dict[str, str]  # For each reason, the place of the first record that had it.


def write_parts(
    context: WorkerContext, plan: CorpusPlan, windows: list[ShardWindow], workers: Workers
) -> tuple[list[str], Tally, Savings | None, advice.CorpusStats]:
    files = []
    tally = Tally()
    savings = Counter[str]()
    unreadable: dict[str, str] = {}
    stats = advice.CorpusStats()
    tasks = ((part.number, partial(write_part, context, part)) for part in ledger_parts(plan, windows))
    for number, totals in workers.in_order(tasks):
        files.append(ledger_path(number))
        tally.add(totals.tally)
        stats.add(totals.stats)
        savings.update(totals.savings)
        unreadable = totals.first_unreadable | unreadable
    for reason, location in unreadable.items():
        cure = _CURES.get(reason, "`codetune inspect --files` lists them all")
        log.warning("Dropped as %s: %d, first at %s. %s.", reason, tally.dropped[reason], location, cure)
    if count := tally.changed["altered_by_template"]:
        log.warning(
            "The template leaves out a part of %d conversations. See them with `inspect --show`.", count
        )
    advice.warn(stats, context.recipe)
    return files, tally, Savings(**savings) if savings["plain_tokens"] else None, stats


def ledger_parts(plan: CorpusPlan, windows: list[ShardWindow]) -> Iterator[LedgerPart]:
    """Yield runs of whole units, each of which becomes one file of the ledger."""
    starts = plan.unit_starts
    unit = 0
    number = 0
    while unit < len(starts) - 1:
        last = min(int(np.searchsorted(starts, starts[unit] + _DOCUMENTS_IN_A_FILE)), len(starts) - 1)
        start = int(starts[unit])
        end = int(starts[last])
        touched = [
            (window.split, window.number)
            for window in windows
            if window.ids[0] < end and window.ids[-1] >= start
        ]
        yield LedgerPart(
            number, range(unit, last), start, plan.fates[start:end], plan.duplicate_of[start:end], touched
        )
        unit = last
        number += 1


def write_part(context: WorkerContext, part: LedgerPart) -> LedgerTotals:
    ids = np.arange(part.first_id, part.first_id + len(part.fates))
    records = (
        pa.concat_tables(map(context.scratch.read_records, part.units)).slice(0, len(ids)).combine_chunks()
    )
    fates = pa.array(FATES).take(part.fates)
    is_kept = part.fates <= VALIDATION
    columns = {name: records[name] for name in records.column_names} | {
        "id": ids,
        "dropped": pc.if_else(is_kept, None, pc.coalesce(fates, records["dropped"])),
        "duplicate_of": pa.array(part.duplicate_of, mask=part.duplicate_of == NONE),
        "split": pc.if_else(is_kept, fates, None),
        "pieces": _pieces(context, part, ids),
        "signature": pc.if_else(is_kept, records["signature"], None),
    }
    ledger = pa.table(columns)
    write_ledger(context.scratch.staged / ledger_path(part.number), ledger)

    tally = Tally()
    stats = advice.CorpusStats()
    tally.count(ledger)
    stats.count(records, is_kept)
    plain = records["plain_tokens"].to_numpy()
    stored = records["tokens"].to_numpy()
    measured = is_kept & (plain > 0)
    savings = Counter(plain_tokens=int(plain[measured].sum()), stored_tokens=int(stored[measured].sum()))

    first_unreadable = {
        reason: ledger["location"][pc.index(ledger["dropped"], reason).as_py()].as_py()
        for reason in _UNREADABLE
        if tally.dropped[reason]
    }
    return LedgerTotals(tally, stats, savings, first_unreadable)


def pieces_column(placements: Array, ids: Array) -> pa.ListArray:
    """Return the pieces of each of `ids`, which are in order. `placements` may also hold those of other documents."""
    placements = placements[np.isin(placements["id"], ids)]
    placements = placements[np.argsort(placements["id"], kind="stable")]
    offsets = np.append(np.searchsorted(placements["id"], ids), len(placements)).astype(np.int32)
    fields = [np.ascontiguousarray(placements[field.name]) for field in PIECE]
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=list(PIECE)))


def _pieces(context: WorkerContext, part: LedgerPart, ids: Array) -> pa.ListArray:
    def of_window(path: AnyPath) -> Array:
        if not context.recipe.packing.repo_context:
            return np.frombuffer(read_checked(path), PLACEMENT)
        # Every window may touch every part, so only its own stretch is read. They are in the order of the ids.
        file = on_this_machine(path)
        mapped = np.memmap(file, PLACEMENT, "r", shape=file.stat().st_size // PLACEMENT.itemsize)
        first, last = (
            bisect.bisect_left(mapped["id"], bound) for bound in (part.first_id, part.first_id + len(ids))
        )
        return np.array(mapped[first:last])

    placements = [of_window(context.scratch.placements(*window)) for window in part.windows]
    return pieces_column(np.concatenate([np.empty(0, PLACEMENT), *placements]), ids)
