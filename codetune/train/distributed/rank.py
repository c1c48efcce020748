"""One of the processes that ranks.py starts: `python -m codetune.train.distributed.rank SOCKET`."""

import logging
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from codetune.errors import CodetuneError, first_line
from codetune.train.distributed.launch import launch


class _SendLog(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send((record.levelno, record.getMessage()))


def _be_a_rank(connection: Connection) -> None:
    """Train with the settings that the parent sends, and send back logs, progress, and the result or the error."""

    def end_with_parent() -> None:
        try:
            connection.recv()
        except (EOFError, ConnectionError):
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent takes Ctrl-C, and ends its ranks.
    settings = connection.recv()
    watcher = threading.Thread(target=end_with_parent, daemon=True)
    watcher.start()
    log = logging.getLogger("codetune")
    log.handlers = [_SendLog(connection)]
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        connection.send(launch(settings, connection.send))
    except Exception as error:
        # The parent has to unpickle the error, so one of a library's class is sent as a RuntimeError.
        is_plain = isinstance(error, CodetuneError) or type(error).__module__ == "builtins"
        report = error if is_plain else RuntimeError(f"{type(error).__name__}: {first_line(error)}")
        report.add_note(f"In rank {os.environ['RANK']}: {traceback.format_exc()}")
        connection.send(report)
    # Stay until the parent ends the run, or the other ranks would report a lost connection instead of this one's error.
    watcher.join()


if __name__ == "__main__":
    _be_a_rank(Connection(int(sys.argv[1])))
