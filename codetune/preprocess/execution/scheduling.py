"""Runs the map and plan phases together.

Workers map (curate and tokenize) units, which are batches of documents, a little ahead. The planner takes them in
order, and gives each document its fate: a split, or a reason to drop it.
"""

import importlib
import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from codetune.encode.text import FastTokenizerDiffersError
from codetune.errors import CodetuneError, NothingNewError
from codetune.files import remove_tree, write_text
from codetune.network import redact_url
from codetune.preprocess.advice import FILTER_REASONS, CorpusStats, warn_of_unread
from codetune.preprocess.ambiguity import AmbiguousCorpusError, count_doubts, refuse_ambiguous
from codetune.preprocess.curation.opt_outs import OPTED_OUT
from codetune.preprocess.dedup.known import KNOWN, NEAR_KNOWN
from codetune.preprocess.execution.scratch import WorkerContext
from codetune.preprocess.execution.workers import Task, Workers
from codetune.preprocess.phases.map import map_unit
from codetune.preprocess.phases.plan import FATES, MAPPED_OUT, TRAIN, VALIDATION, CorpusPlan, Planner
from codetune.progress import OnProgress, Progress
from codetune.shards import destination
from codetune.sources.unit import Source, Unit

log = logging.getLogger(__name__)

_CURES = {
    "validation": "Hold out fewer, with --validation-size, --validation-fraction or --hold-out-by file",
    **dict.fromkeys(FILTER_REASONS, "If these are prose or data that you want, pass --filters none"),
    "too_large": "Raise --max-document-bytes, or if one line holds a whole table, save a record on each line",
    "undecodable": "The files are not Unicode, so name their --encoding",
    "lfs_pointer": "Fetch the files with `git lfs pull`",
    "data_file": "To train on data or translations, name them with --include or --language",
    "not_sampled": "Raise --sample",
    "too_long": "Raise --seq-length to {length}, or pass --too-long truncate",
    "prompt_too_long": "Raise --seq-length to {length}",
    "other_language": "Check --language",
    "license": "Check --license",
    "excluded": "Check --exclude",
    OPTED_OUT: "Check --without",
    "contaminated": "Check --decontaminate",
}


def map_and_plan(
    context: WorkerContext, sources: list[Source], workers: Workers, on_progress: OnProgress
) -> CorpusPlan:
    """Map every unit and return the plan. If the fast tokenizer proves wrong, all is done again without it."""
    slow_marker = context.scratch.folder / "reference-tokenizer-only"  # Kept for a resumed run.
    if not slow_marker.exists():
        try:
            return _in_order(context, sources, workers, on_progress)
        except AmbiguousCorpusError:
            # The user may rerun with other settings, which is refused while unfinished work is there.
            destination.discard_work(context.out)
            raise
        except FastTokenizerDiffersError:
            log.warning("The fast tokenizer disagreed with `tokenizers`. Starting again with the slower one.")
            remove_tree(context.scratch.records(0).parent)
            write_text(slow_marker, "")
    return _in_order(replace(context, fast=False), sources, workers, on_progress)


def _in_order(
    context: WorkerContext, sources: list[Source], workers: Workers, on_progress: OnProgress
) -> CorpusPlan:
    """Have the workers map the units, feed the records to the planner until a limit is reached, and check the plan."""
    settings = context.recipe.splitting
    planner = Planner(context.recipe, context.is_update)
    doubts: Counter[str] = Counter()
    total_bytes = sum(source.size for source in sources)
    bytes_done = 0
    units_done = 0

    def tasks() -> Iterator[tuple[tuple[int, Unit], Task]]:
        """Yield each unit with its number, and the task that maps it, or None if an earlier run has done that."""
        finished = context.scratch.finished()
        for number, unit in enumerate(unit for source in sources for unit in source.units()):
            is_done = context.scratch.records(number) in finished
            yield (number, unit), None if is_done else partial(map_unit, context, number, unit)

    def share_done() -> float:
        """Return the progress towards whichever ends the reading first: the sources, --limit or --max-tokens."""
        amounts = [
            (bytes_done, total_bytes),
            (planner.read, settings.limit),
            (planner.tokens_so_far, settings.max_tokens),
        ]
        return min(max(part / whole if whole else 0 for part, whole in amounts), 1)

    def units_left() -> float:
        """Estimate the units that are still needed, so that a small budget fetches little more than that."""
        if not settings.limit and not settings.max_tokens:
            return float("inf")
        if not share_done():  # There is nothing to estimate from yet.
            return units_done + 1
        return units_done * (1 / share_done() - 1)

    with closing(workers.in_order(tasks(), units_left)) as results:
        for (number, unit), _ in results:
            if not units_done:
                _import_pandas()
            records = context.scratch.read_records(number)
            planner.add(records, unit.held_out)
            doubts.update(count_doubts(records))
            refuse_ambiguous(doubts, context.consents)
            bytes_done += unit.size
            units_done += 1
            expected = bytes_done if planner.is_full or not share_done() else int(bytes_done / share_done())
            on_progress(Progress("Tokenizing", bytes_done, expected, "bytes", f"{planner.read:,} documents"))
            if planner.is_full:
                break
    plan = planner.finish()
    _check_plan(context, plan, sources, was_cut_short=planner.is_full)
    return plan


def _check_plan(context: WorkerContext, plan: CorpusPlan, sources: list[Source], was_cut_short: bool) -> None:
    """Refuse a plan with nothing to train on, and say if a limit left documents unread or nothing is held out."""
    if not (plan.fates == TRAIN).any():
        _refuse_empty(context, plan)
    if was_cut_short:
        warn_of_unread(sources, _last_read(context, plan), context.recipe.splitting)
    # An update needs no validation, since the previous folders may have all of it.
    if not context.is_update and not (plan.fates == VALIDATION).any():
        _report_no_validation(context)


def _report_no_validation(context: WorkerContext) -> None:
    """Say that nothing is held out. That is an error if the user named the documents to hold out."""
    settings = context.recipe.splitting
    if settings.held_out_share or settings.validation_size:
        log.info(
            "The corpus is too small to hold anything out, so a model cannot be scored on it. "
            "--validation-size 1 holds out one %s all the same.",
            "document" if settings.hold_out_by == "text" else settings.hold_out_by,
        )
    if settings.hold_out:
        destination.discard_work(context.out)
        raise CodetuneError(
            "--hold-out matches no file that is kept. Write it as in .gitignore, from the source's root."
        )
    if settings.validation_dataset:
        destination.discard_work(context.out)
        raise CodetuneError(
            f"Every document of {redact_url(settings.validation_dataset)} was dropped. Check --validation-dataset."
        )


def _last_read(context: WorkerContext, plan: CorpusPlan) -> tuple[str, str]:
    """Return the source and the location of the last document that the plan took."""
    unit = len(plan.unit_starts) - 2  # The last entry is the end of the last unit.
    row = int(plan.unit_starts[-1] - plan.unit_starts[-2]) - 1
    records = context.scratch.read_records(unit)
    return records["source"][row].as_py(), records["location"][row].as_py()


def _refuse_empty(context: WorkerContext, plan: CorpusPlan) -> NoReturn:
    """Discard the work, and raise an error that counts the reasons for dropping and names a cure for the commonest."""
    # The plan's own reasons. Those of the map phase (MAPPED_OUT) are in the records.
    reasons: Counter[str | None] = Counter(FATES[fate] for fate in plan.fates.tolist() if fate != MAPPED_OUT)
    first_location = ""
    stats = CorpusStats()  # Only for the lengths of conversations.
    for unit, count in enumerate(np.diff(plan.unit_starts).tolist()):
        records = context.scratch.read_records(unit).slice(0, count)
        reasons.update(records["dropped"].drop_null().to_pylist())
        stats.count(records, is_kept=np.zeros(len(records), bool))
        if not first_location:
            first_location = "".join(records["location"][:1].to_pylist())
    destination.discard_work(context.out)
    if not reasons:
        cause = (
            "The first document alone exceeds --max-tokens"
            if context.recipe.splitting.max_tokens
            else "The source is empty"
        )
        raise CodetuneError(f"{cause}, so there is nothing to train on. Check --dataset and the amounts.")
    listed = ", ".join(f"{reason} {count:,}" for reason, count in reasons.most_common())
    if context.is_update and not reasons.keys().isdisjoint((KNOWN, NEAR_KNOWN, OPTED_OUT, "validation")):
        raise NothingNewError(f"Nothing new to train on ({listed}), so no folder was written.")
    commonest, _ = reasons.most_common()[0]
    template = _CURES.get(str(commonest), "Look at the first, {first}")
    cure = template.format(first=first_location, length=stats.lengths and stats.length_for_most())
    raise CodetuneError(f"None of the {len(plan.fates):,} documents is left to train on: {listed}. {cure}.")


def _import_pandas() -> None:
    """Import pandas before pyarrow does, and in another thread, since both can swallow a Ctrl-C meanwhile."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(importlib.import_module, "pandas").result()
