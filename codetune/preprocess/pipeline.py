"""The whole of preprocessing, top to bottom."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from codetune.buckets import AnyPath
from codetune.errors import NothingNewError
from codetune.preprocess.execution.cluster import cluster_workers
from codetune.preprocess.execution.disk import check_disk, disk_needed, room_in, unknown_share
from codetune.preprocess.execution.resume import finished_already, start_or_resume
from codetune.preprocess.execution.scheduling import map_and_plan
from codetune.preprocess.execution.scratch import Scratch, WorkerContext
from codetune.preprocess.execution.workers import Workers, local_workers
from codetune.preprocess.job import Job, open_inputs, prepare_job, worker_count
from codetune.preprocess.phases.ledger import write_parts
from codetune.preprocess.phases.map import map_unit
from codetune.preprocess.phases.pack import pack_windows, units_to_redo
from codetune.preprocess.phases.plan import TRAIN, VALIDATION
from codetune.preprocess.settings import PreprocessSettings
from codetune.progress import OnProgress
from codetune.shards import destination
from codetune.shards.finish import finish_folder
from codetune.shards.manifest import WORK, Manifest

log = logging.getLogger(__name__)


def run(settings: PreprocessSettings, on_progress: OnProgress) -> Manifest:
    """Start the workers, prepare the job, claim --out, and make the folder."""
    sources, previous = open_inputs(settings, on_progress, checksums=True)
    with _leaving_no_empty_folder(settings.out), ExitStack() as stack:
        # The lock on --out goes on this inner stack, so that it is released only after the workers have ended.
        locking = stack.enter_context(ExitStack())
        # Local workers start early, to do their imports while the tokenizer is fetched.
        count = 1 if settings.cluster else worker_count(settings, sources)
        workers = stack.enter_context(local_workers(count, imports=(map_unit.__module__, "pandas")))
        job = prepare_job(settings, sources, previous, workers, on_progress)
        for line in job.choices.values():
            log.info("%s", line)
        out = settings.out.absolute()
        check_claim = locking.enter_context(destination.claim_anywhere(out))
        if settings.cluster:
            workers = stack.enter_context(cluster_workers(settings.cluster, out / WORK))
        return _make_folder(job, out, settings.overwrite, workers, check_claim, on_progress)


@contextmanager
def _leaving_no_empty_folder(out: AnyPath) -> Iterator[None]:
    """Remove a local --out that is left empty because an update found nothing new."""
    try:
        yield
    except NothingNewError:
        if isinstance(out, Path):
            with suppress(OSError):
                out.rmdir()
        raise


def _make_folder(
    job: Job,
    out: AnyPath,
    overwrite: bool,
    workers: Workers,
    check_claim: Callable[[], None],
    on_progress: OnProgress,
) -> Manifest:
    """Map, plan and pack the documents, write the ledger, and move all into `out`, unless it is there already.

    `check_claim` raises an error if this run no longer holds the folder.
    """
    tokenizer = job.vocabulary.tokenizer
    identity = job.identity()
    if not overwrite and (manifest := finished_already(out, identity)):
        return manifest
    if isinstance(out, Path):
        _check_disk(job, out, workers.count())
    scratch = start_or_resume(out / WORK, identity, overwrite)
    context = _write_context(job, out, scratch)

    plan = map_and_plan(context, job.sources, workers, on_progress)
    shard_size = job.recipe.packing.shard_size
    # A window is the documents of one shard.
    windows = [*plan.windows(VALIDATION, shard_size), *plan.windows(TRAIN, shard_size)]
    if lost := units_to_redo(context, plan, windows):
        # These units' token files are needed but gone. Deleting a unit's records makes map_and_plan redo it.
        for unit in lost:
            context.scratch.records(unit).unlink()
        map_and_plan(context, job.sources, workers, on_progress)
    shards = pack_windows(context, plan, windows, workers, on_progress)
    ledger = write_parts(context, plan, windows, workers)
    job.without.report(ledger.stats.opted_out_by, ledger.stats.documents["unnamed"])

    staged = context.scratch.staged
    files = [*ledger.files, *(f"tokenizer/{name}" for name in tokenizer.save(staged / "tokenizer"))]
    destination.install(out, staged, [*files, *(shard.path for shard in shards)], check_claim)
    check_claim()
    return finish_folder(
        out,
        shards,
        files,
        ledger.tally,
        savings=ledger.savings,
        parent=None,
        removed=ledger.stats.removed.joined(*(folder.manifest.removed for folder in job.previous)),
        choices=job.choices,
        decontaminated=job.avoided.digests,
        **identity,
    )


def _write_context(job: Job, out: AnyPath, scratch: Scratch) -> WorkerContext:
    """Save the tokenizer and the exclusions where workers read them, and return what each task is given."""
    tokenizer = job.vocabulary.tokenizer
    tokenizer.save(scratch.tokenizer)
    job.exclusions.save(scratch.exclusions)
    return WorkerContext(
        job.recipe,
        job.sources[0].kind,
        out,
        scratch,
        vocab_size=tokenizer.size,
        bos=tuple(tokenizer.bos),
        eos=tokenizer.ids[tokenizer.config["eos_token"]],
        template_name=job.vocabulary.template_name,
        first_idiom=job.vocabulary.first_idiom,
        fast=True,
        is_update=bool(job.previous),
        consents=job.consents,
    )


def _check_disk(job: Job, out: Path, workers: int) -> None:
    """Refuse a job that will not fit on the disk. If an update seems too large, only its new text is counted."""
    vocab_size = job.vocabulary.tokenizer.size
    needed = disk_needed(job.sources, job.recipe, vocab_size, workers)
    if job.exclusions.known and needed > room_in(out):
        share = unknown_share(job.sources, job.exclusions.known, job.recipe.splitting.limit)
        needed = disk_needed(job.sources, job.recipe, vocab_size, workers, share)
    check_disk(needed, out)
