"""A local process pool, behind the same interface as the Dask cluster."""

import gc
import importlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from codetune.allocator import keep_freed_memory
from codetune.errors import CodetuneError

Label = TypeVar("Label")
Task = Callable[[], Any] | None  # None stands for work that an earlier run finished.

_SECONDS_TO_DRAIN = 60
_SECONDS_BETWEEN_COUNTS = 30
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@dataclass(frozen=True)
class Workers:
    executor: Executor | None  # None runs each task in this process.
    count: Callable[[], int]  # A cluster may grow while the run goes on.

    def in_order(
        self, tasks: Iterable[tuple[Label, Task]], still_needed: Callable[[], float] = lambda: float("inf")
    ) -> Generator[tuple[Label, Any], None, None]:
        """Run the tasks, and yield each one's label and result in order. A task that is None has the result None.

        At most two tasks for each worker, and one more, run ahead; fewer if `still_needed()` estimates that the caller
        will stop sooner.
        """
        running: deque[tuple[Label, Future[Any] | None]] = deque()

        def oldest() -> tuple[Label, Any]:
            """Wait for the task that was submitted first, and return its label and result."""
            label, future = running.popleft()
            while future and not future.done() and wait([future], _SECONDS_BETWEEN_COUNTS).not_done:
                self.count()  # Called only for its warning, if a cluster has no workers left.
            return label, future.result() if future else None

        try:
            for label, task in tasks:
                if self.executor is None:
                    yield label, task() if task else None
                    continue
                running.append((label, self.executor.submit(task) if task else None))
                while running and len(running) >= min(2 * self.count() + 1, still_needed()):
                    yield oldest()
            while running:
                yield oldest()
        except (GeneratorExit, Exception):
            # Tasks that ran ahead must not write into the folder after the caller has moved on.
            wait([future for _, future in running if future], _SECONDS_TO_DRAIN)
            raise


@contextmanager
def local_workers(count: int, imports: tuple[str, ...]) -> Iterator[Workers]:
    """Yield a pool whose workers start at once, and import the modules that `imports` names."""
    if count == 1:
        _use_one_thread()
        yield Workers(executor=None, count=lambda: 1)
        return
    others = set(multiprocessing.active_children())
    # Spawned, not forked: the tokenizers and pyarrow run threads, which a fork would leave deadlocked.
    pool = ProcessPoolExecutor(
        count, multiprocessing.get_context("spawn"), initializer=_start_worker, initargs=imports
    )
    try:
        for _ in range(count):
            pool.submit(int)  # A pool starts a process only for a task.
        yield Workers(pool, lambda: count)
    except BrokenProcessPool as error:
        raise CodetuneError(
            "A worker process died, perhaps for lack of memory. "
            "Run the same command again to carry on, with fewer --workers if it recurs."
        ) from error
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        pool.shutdown(cancel_futures=True)


def _use_one_thread() -> None:
    for name in ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"):
        os.environ.setdefault(name, "1")


def _start_worker(*imports: str) -> None:
    _use_one_thread()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent takes Ctrl-C, and ends its workers.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    keep_freed_memory()
    for name in imports:
        importlib.import_module(name)
    gc.freeze()  # The work makes many objects and hardly a cycle, so searching for cycles is kept rare.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
