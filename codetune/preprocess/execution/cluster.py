"""Workers on a Dask cluster. They take the same tasks as local ones, and meet in the same folder."""

import functools
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from codetune import __version__
from codetune.buckets import AnyPath
from codetune.errors import CodetuneError, UsageError, first_line
from codetune.files import write_text
from codetune.preprocess.execution.workers import Workers

log = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 15
_ALL_WORKERS = -1
_RETRIES = 2  # Of a task, whose worker may have been cut off from the bucket.


@contextmanager
def cluster_workers(address: str, work: AnyPath) -> Iterator[Workers]:
    """Yield the workers of the Dask scheduler at `address`, once each is known to see the folder `work`."""
    try:
        import distributed
    except ImportError as error:
        raise CodetuneError("--cluster needs Dask. Install codetune with its extra, [cluster].") from error
    if "://" in address and not address.startswith(("tcp://", "tls://", "ws://", "wss://", "ucx://")):
        raise UsageError("--cluster takes a Dask scheduler's address, such as tcp://host:8786.")
    try:
        client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CodetuneError(f"No Dask scheduler answers ({first_line(error)}). Check --cluster.") from error

    @functools.lru_cache(1)
    def threads(second: int) -> int:
        """Count the running threads. The argument is only the cache's key, so the scheduler is asked once a second."""
        workers = client.scheduler_info(n_workers=_ALL_WORKERS)["workers"].values()
        count = sum(worker["nthreads"] for worker in workers if worker["status"] == "running")
        if not count:
            log.warning(
                "The cluster has no workers, or all have paused for lack of memory. "
                "Waiting for one; Ctrl-C keeps the finished work."
            )
        return max(count, 1)

    with client:
        _check_workers(client, work)
        try:
            executor = client.get_executor(pure=False, retries=_RETRIES)
            yield Workers(executor, lambda: threads(int(time.monotonic())))
        except (distributed.KilledWorker, distributed.comm.CommClosedError, CancelledError) as error:
            raise CodetuneError(
                f"The cluster lost a task ({type(error).__name__}). Look at its workers' memory and its scheduler, "
                "then run the same command again to carry on."
            ) from error


def _check_workers(client: Any, work: AnyPath) -> None:
    """Refuse a worker that has another codetune, or that does not see the output folder."""
    if not client.nthreads():
        log.info("Waiting for the cluster's first worker.")
        client.wait_for_workers(1)
    note = work / "cluster"
    word = os.urandom(8).hex()
    write_text(note, word)
    try:
        answers = client.run(_report, note)
    except ImportError as error:
        raise CodetuneError(f"A worker cannot run codetune ({error}). Install it on every worker.") from error
    finally:
        note.unlink()
    for worker, (version, seen) in answers.items():
        if version != __version__:
            raise CodetuneError(
                f"Worker {worker} has codetune {version}, not {__version__}. Install the same."
            )
        if seen != word:
            raise CodetuneError(
                f"Worker {worker} does not see {work.parent}. Put --out in a bucket or on a shared disk."
            )
    log.info("Running on %d workers of the cluster.", len(answers))


def _report(note: AnyPath) -> tuple[str, str | None]:
    return __version__, note.read_bytes().decode() if note.exists() else None
