"""The whole of preprocessing, top to bottom."""

import importlib
import json
import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np

from codetune.errors import CodetuneError
from codetune.files import write_text
from codetune.preprocess.accounting import ledger_parts, write_part
from codetune.preprocess.cluster import cluster_workers
from codetune.preprocess.estimate import check_disk, disk_needed
from codetune.preprocess.job import Job, prepare_job, worker_count
from codetune.preprocess.mapping import Recipe, map_unit
from codetune.preprocess.planning import FATES, MAPPED_OUT, TRAIN, VALIDATION, Plan, Planner, Window
from codetune.preprocess.resuming import finished_already, start_or_resume
from codetune.preprocess.scratch import Scratch
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sharding import pack_window, units_of
from codetune.preprocess.sources import open_sources
from codetune.preprocess.sources.unit import Source, Unit
from codetune.preprocess.tokenizing import FastTokenizerDiffersError
from codetune.preprocess.workers import Task, Workers, local_workers
from codetune.progress import OnProgress, Progress
from codetune.shards import destination
from codetune.shards.finish import Tally, finish_folder
from codetune.shards.ledger import ledger_path
from codetune.shards.manifest import Manifest, Savings, Shard

log = logging.getLogger(__name__)


def run(settings: PreprocessSettings, on_progress: OnProgress) -> Manifest:
    sources = open_sources(settings, on_progress, checksums=True)
    with ExitStack() as stack:
        # Local workers do their imports while the tokenizer is fetched. They end before the lock is given up.
        locking = stack.enter_context(ExitStack())
        count = 1 if settings.cluster else worker_count(settings, sources)
        workers = stack.enter_context(local_workers(count, imports=(map_unit.__module__, "pandas")))
        job = prepare_job(settings, sources)
        work = locking.enter_context(destination.claim(job.settings.out))
        if settings.cluster:
            workers = stack.enter_context(cluster_workers(settings.cluster, work))
        return _make_folder(job, work, workers, on_progress)


def _make_folder(job: Job, work: Path, workers: Workers, on_progress: OnProgress) -> Manifest:
    settings, tokenizer, identity = job.settings, job.vocabulary.tokenizer, job.identity()
    if not settings.overwrite and (manifest := finished_already(settings.out, identity)):
        return manifest
    check_disk(disk_needed(job.sources, settings, tokenizer.size, workers.count()), settings)
    recipe = _write_recipe(job, start_or_resume(settings.out, work, identity, settings.overwrite))

    plan = _map_with_checked_tokenizer(recipe, job.sources, workers, on_progress)
    if not (plan.fates == TRAIN).any():
        _refuse_empty(recipe, plan)
    windows = [w for split in (VALIDATION, TRAIN) for w in plan.windows(split, settings.shard_size)]
    shards = _pack(recipe, plan, windows, workers, on_progress)
    files, tally, savings = _write_ledger(recipe, plan, windows, workers)

    _move_into_place(recipe, [*files, *(shard.path for shard in shards)])
    files += [f"tokenizer/{name}" for name in tokenizer.save(settings.out / "tokenizer")]
    return finish_folder(settings.out, shards, files, tally, savings=savings, parent=None, **identity)


def _write_recipe(job: Job, scratch: Scratch) -> Recipe:
    tokenizer = job.vocabulary.tokenizer
    tokenizer.save(scratch.tokenizer)
    write_text(scratch.passages, json.dumps(job.passages))
    return Recipe(
        job.settings,
        scratch,
        tokenizer.size,
        job.vocabulary.template_name,
        job.vocabulary.first_idiom,
        fast=True,
    )


def _map_with_checked_tokenizer(
    recipe: Recipe, sources: list[Source], workers: Workers, on_progress: OnProgress
) -> Plan:
    distrusted = recipe.scratch.folder / "reference-tokenizer-only"
    if not distrusted.exists():
        try:
            return _map_and_plan(recipe, sources, workers, on_progress)
        except FastTokenizerDiffersError:
            log.warning("The fast tokenizer disagreed with `tokenizers`. Starting again with the slower one.")
            shutil.rmtree(recipe.scratch.records(0).parent, ignore_errors=True)
            distrusted.touch()
    return _map_and_plan(replace(recipe, fast=False), sources, workers, on_progress)


def _map_and_plan(recipe: Recipe, sources: list[Source], workers: Workers, on_progress: OnProgress) -> Plan:
    settings, planner = recipe.settings, Planner(recipe.settings)
    total, done, units_done = sum(source.size for source in sources), 0, 0

    def tasks() -> Iterator[tuple[tuple[int, Unit], Task]]:
        for number, unit in enumerate(unit for source in sources for unit in source.units()):
            is_done = recipe.scratch.records(number).exists()
            yield (number, unit), None if is_done else partial(map_unit, recipe, number, unit)

    def share_done() -> float:
        amounts = [
            (done, total),
            (planner.read, settings.limit),
            (planner.tokens_so_far, settings.max_tokens),
        ]
        return min(max(part / whole if whole else 0 for part, whole in amounts), 1)

    def units_left() -> float:
        """Bounds the look-ahead, so that a small budget fetches little more than it needs."""
        if not settings.limit and not settings.max_tokens:
            return float("inf")
        return units_done * (1 / share_done() - 1) if share_done() else units_done + 1

    with closing(workers.in_order(tasks(), units_left)) as results:
        for (number, unit), _ in results:
            importlib.import_module("pandas")  # pyarrow is about to, and would swallow a Ctrl-C meanwhile.
            planner.add(recipe.scratch.read_records(number), unit.held_out)
            done, units_done = done + unit.size, units_done + 1
            expected = done if planner.is_full or not share_done() else int(done / share_done())
            on_progress(Progress("Tokenizing", done, expected, "bytes", f"{planner.read:,} documents"))
            if planner.is_full:
                break
    return planner.finish()


def _refuse_empty(recipe: Recipe, plan: Plan) -> NoReturn:
    reasons: Counter[str | None] = Counter(FATES[fate] for fate in plan.fates.tolist() if fate != MAPPED_OUT)
    first = ""
    for unit, count in enumerate(np.diff(plan.unit_starts).tolist()):
        records = recipe.scratch.read_records(unit).slice(0, count)
        reasons.update(records["dropped"].drop_null().to_pylist())
        first = first or "".join(records["location"][:1].to_pylist())
    destination.clear(recipe.settings.out)
    if not reasons:
        cause = (
            "The first document alone exceeds --max-tokens"
            if recipe.settings.max_tokens
            else "The source is empty"
        )
        raise CodetuneError(f"{cause}, so there is nothing to train on. Check --dataset and the amounts.")
    listed = ", ".join(f"{reason} {count:,}" for reason, count in reasons.most_common())
    raise CodetuneError(
        f"None of the {len(plan.fates):,} documents is left to train on: {listed}. "
        f"Look at the first, {first}, or relax the options behind these reasons."
    )


def _pack(
    recipe: Recipe, plan: Plan, windows: list[Window], workers: Workers, on_progress: OnProgress
) -> list[Shard]:
    """Validation comes first because its documents lie in all units. Then each unit can go once it is packed."""
    scratch, shards, freed = recipe.scratch, [], 0
    total, done = int(plan.tokens[plan.fates <= VALIDATION].sum(dtype=np.int64)), 0
    tasks = (
        (
            w,
            None
            if scratch.packed(w.split, w.number).exists()
            else partial(pack_window, recipe, w, plan.unit_starts),
        )
        for w in windows
    )
    for window, _ in workers.in_order(tasks):
        shards.append(Shard.model_validate_json(scratch.packed(window.split, window.number).read_bytes()))
        if window.split == "train":
            for unit in range(freed, freed := int(units_of(window.ids[-1:], plan.unit_starts)[0])):
                scratch.tokens(unit).unlink(missing_ok=True)
                scratch.mask(unit).unlink(missing_ok=True)
        done += shards[-1].tokens
        on_progress(Progress("Packing", done, total, "tokens"))
    return shards


def _write_ledger(
    recipe: Recipe, plan: Plan, windows: list[Window], workers: Workers
) -> tuple[list[str], Tally, Savings | None]:
    files, tally, savings, unreadable = [], Tally(), Counter[str](), dict[str, str]()
    tasks = ((part.number, partial(write_part, recipe, part)) for part in ledger_parts(plan, windows))
    for number, account in workers.in_order(tasks):
        files.append(ledger_path(number))
        tally.add(account.tally)
        savings.update(account.savings)
        unreadable = account.first_unreadable | unreadable
    for reason, place in unreadable.items():
        log.warning(
            "Dropped as %s: %d, first at %s. The ledger lists them all.", reason, tally.dropped[reason], place
        )
    if count := tally.changed["altered_by_template"]:
        log.warning(
            "The template leaves out a part of %d conversations. See them with `inspect --show`.", count
        )
    return files, tally, Savings(**savings) if savings["plain_tokens"] else None


def _move_into_place(recipe: Recipe, paths: list[str]) -> None:
    out, staged = recipe.settings.out, recipe.scratch.staged
    destination.remove_partial_files(out)
    for path in paths:
        (out / path).parent.mkdir(exist_ok=True)
        if (staged / path).exists():
            (staged / path).replace(out / path)
        elif not (out / path).exists():
            destination.clear(out)
            raise CodetuneError(
                f"{path} was deleted from the unfinished work in {out}. Run the command again."
            )
