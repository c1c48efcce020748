"""Starts one process for each device, and hands their notes, progress and errors back to the caller.

torch's own launcher would lose those, and kills ranks 30 seconds after SIGTERM, too soon to save a large model.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Pipe, wait
from typing import Any

from codetune.cores import usable_cores
from codetune.errors import CodetuneError
from codetune.progress import OnProgress, Progress
from codetune.train.distributed.signals import StoppedError, StopRequest
from codetune.train.settings import TrainResult, TrainSettings


def run_ranks(settings: TrainSettings, count: int, on_progress: OnProgress) -> TrainResult:
    """Train in `count` child processes and return the first one's result. No child outlives this call."""
    ranks: dict[Any, subprocess.Popen[bytes]] = {}

    def pass_on_sigterm() -> None:
        for process in ranks.values():
            process.terminate()

    stop = StopRequest(pass_on_sigterm)
    try:
        with stop.listening():
            shared = _environment(count)
            for rank in range(count):
                ours, theirs = Pipe()
                with theirs:
                    # -P keeps the working folder, which may have a train.py of its own, off the import path.
                    ranks[ours] = subprocess.Popen(
                        [sys.executable, "-P", "-m", f"{__package__}.rank", str(theirs.fileno())],
                        env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                        pass_fds=[theirs.fileno()],
                        stdout=sys.__stderr__,
                    )
                ours.send(settings)
            return _relay(ranks, stop.watching(on_progress))
    except StoppedError:
        if stop.is_ctrl_c:
            raise KeyboardInterrupt from None
        raise
    finally:
        for connection, process in ranks.items():
            process.kill()
            process.wait()
            connection.close()


def _environment(count: int) -> dict[str, str]:
    """Return the variables that all ranks share. The user's own override `defaults`, but not the sizes or address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    defaults = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], str(count))
    return defaults | dict(os.environ) | sizes | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def _relay(ranks: dict[Any, subprocess.Popen[bytes]], on_progress: OnProgress) -> TrainResult:
    """Pass on the ranks' progress and logs, and raise the first error. Once all are done, return rank 0's result."""
    results: dict[Any, TrainResult] = {}
    while running := [connection for connection in ranks if connection not in results]:
        ready: list[Any] = wait(running)
        for connection in ready:
            try:
                message = connection.recv()
            except (EOFError, ConnectionError):
                status = ranks[connection].wait()
                cause = ", perhaps for lack of memory (see --dry-run)" if status == -signal.SIGKILL else ""
                raise CodetuneError(
                    f"Rank {list(ranks).index(connection)} ended with status {status}{cause}. Carry on with --resume."
                ) from None
            if isinstance(message, Exception):
                raise message
            if isinstance(message, Progress):
                on_progress(message)
            elif isinstance(message, TrainResult):
                results[connection] = message
            else:
                level, text = message
                logging.getLogger(__name__).log(level, text)
    for connection, process in ranks.items():
        connection.send("end")
        process.wait()  # So that its loggers can flush.
    return results[next(iter(ranks))]
