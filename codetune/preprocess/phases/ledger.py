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
from codetune.preprocess.execution.scratch import Scratch, WorkerContext, read_checked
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
    placement_files: list[AnyPath]  # Of the shards that may hold its documents.


@dataclass(frozen=True)
class LedgerTotals:
    tally: Tally
    stats: advice.CorpusStats
    savings: Counter[str]
    first_unreadable: dict[str, str]  # For each reason, the place of the first record that had it.


@dataclass(frozen=True)
class WrittenLedger:
    files: list[str]
    tally: Tally
    savings: Savings | None
    stats: advice.CorpusStats


def write_parts(
    context: WorkerContext, plan: CorpusPlan, windows: list[ShardWindow], workers: Workers
) -> WrittenLedger:
    """Write the whole ledger, sum up what it holds, and warn of what the user may not expect."""
    files = []
    tally = Tally()
    savings = Counter[str]()
    unreadable: dict[str, str] = {}
    stats = advice.CorpusStats()
    parts = ledger_parts(plan, windows, context.scratch)
    tasks = ((part.number, partial(write_part, context, part)) for part in parts)
    for number, totals in workers.in_order(tasks):
        files.append(ledger_path(number))
        tally.add(totals.tally)
        stats.add(totals.stats)
        savings.update(totals.savings)
        unreadable = totals.first_unreadable | unreadable  # An earlier part's location wins.
    _warn_of_lost_text(tally, unreadable)
    advice.warn(stats, context.recipe)
    measured = Savings(**savings) if savings["plain_tokens"] else None
    return WrittenLedger(files, tally, measured, stats)


def _warn_of_lost_text(tally: Tally, first_unreadable: dict[str, str]) -> None:
    for reason, location in first_unreadable.items():
        cure = _CURES.get(reason, "`codetune inspect --files` lists them all")
        log.warning("Dropped as %s: %d, first at %s. %s.", reason, tally.dropped[reason], location, cure)
    if count := tally.changed["altered_by_template"]:
        log.warning(
            "The template leaves out a part of %d conversations. See them with `inspect --show`.", count
        )


def ledger_parts(plan: CorpusPlan, windows: list[ShardWindow], scratch: Scratch) -> Iterator[LedgerPart]:
    """Yield a part for each file of the ledger: consecutive whole units, until they reach _DOCUMENTS_IN_A_FILE."""
    starts = plan.unit_starts
    unit_count = len(starts) - 1
    first_unit = 0
    number = 0
    while first_unit < unit_count:
        first_id = int(starts[first_unit])
        end_unit = min(int(np.searchsorted(starts, first_id + _DOCUMENTS_IN_A_FILE)), unit_count)
        end_id = int(starts[end_unit])
        overlapping = [window for window in windows if window.ids[0] < end_id and window.ids[-1] >= first_id]
        yield LedgerPart(
            number=number,
            units=range(first_unit, end_unit),
            first_id=first_id,
            fates=plan.fates[first_id:end_id],
            duplicate_of=plan.duplicate_of[first_id:end_id],
            placement_files=[scratch.placements(window.split, window.number) for window in overlapping],
        )
        first_unit = end_unit
        number += 1


def write_part(context: WorkerContext, part: LedgerPart) -> LedgerTotals:
    """Write one file of the ledger, and return what it adds to the totals."""
    ids = np.arange(part.first_id, part.first_id + len(part.fates))
    of_units = pa.concat_tables(map(context.scratch.read_records, part.units))
    records = of_units.slice(0, len(ids)).combine_chunks()  # A limit may end inside the last unit.
    fate_names = pa.array(FATES).take(part.fates)  # Null where the record has the map phase's reason.
    is_kept = part.fates <= VALIDATION  # The two splits are the lowest fates.
    columns = {name: records[name] for name in records.column_names} | {
        "id": ids,
        "dropped": pc.if_else(is_kept, None, pc.coalesce(fate_names, records["dropped"])),
        "duplicate_of": pa.array(part.duplicate_of, mask=part.duplicate_of == NONE),
        "split": pc.if_else(is_kept, fate_names, None),
        "pieces": _pieces(context, part, ids),
        "signature": pc.if_else(is_kept, records["signature"], None),
    }
    ledger = pa.table(columns)
    write_ledger(context.scratch.staged / ledger_path(part.number), ledger)

    tally = Tally()
    stats = advice.CorpusStats()
    tally.count(ledger)
    stats.count(records, is_kept)
    return LedgerTotals(tally, stats, _savings(records, is_kept), _first_unreadable(ledger, tally))


def _savings(records: pa.Table, is_kept: Array) -> Counter[str]:
    """Return the tokens of the documents that were also tokenized without SPy, in both forms."""
    plain = records["plain_tokens"].to_numpy()
    stored = records["tokens"].to_numpy()
    is_measured = is_kept & (plain > 0)
    return Counter(plain_tokens=int(plain[is_measured].sum()), stored_tokens=int(stored[is_measured].sum()))


def _first_unreadable(ledger: pa.Table, tally: Tally) -> dict[str, str]:
    """Return the place of the first record that had each of the reasons for being unreadable."""
    locations = {}
    for reason in _UNREADABLE:
        if tally.dropped[reason]:
            row = pc.index(ledger["dropped"], reason).as_py()
            locations[reason] = ledger["location"][row].as_py()
    return locations


def pieces_column(placements: Array, ids: Array) -> pa.ListArray:
    """Return, for each of the sorted document `ids`, the list of its rows in `placements`. Other rows are ignored."""
    placements = placements[np.isin(placements["id"], ids)]
    placements = placements[np.argsort(placements["id"], kind="stable")]
    first_of_each = np.searchsorted(placements["id"], ids)
    offsets = np.append(first_of_each, len(placements)).astype(np.int32)
    fields = [np.ascontiguousarray(placements[field.name]) for field in PIECE]
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=list(PIECE)))


def _pieces(context: WorkerContext, part: LedgerPart, ids: Array) -> pa.ListArray:
    """Return the ledger's column that says where each of a part's documents is stored."""
    placements = [np.empty(0, PLACEMENT)]
    for path in part.placement_files:
        if context.recipe.packing.repo_context:
            placements.append(_placements_between(path, part.first_id, part.first_id + len(ids)))
        else:
            placements.append(np.frombuffer(read_checked(path), PLACEMENT))
    return pieces_column(np.concatenate(placements), ids)


def _placements_between(path: AnyPath, first_id: int, end_id: int) -> Array:
    """Read the placements of only these ids from a file sorted by id. It may be large, and needed by every part."""
    file = on_this_machine(path)
    mapped = np.memmap(file, PLACEMENT, "r", shape=file.stat().st_size // PLACEMENT.itemsize)
    first = bisect.bisect_left(mapped["id"], first_id)
    end = bisect.bisect_left(mapped["id"], end_id)
    return np.array(mapped[first:end])
