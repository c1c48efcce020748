"""SIGTERM, as schedulers send it before they kill a job, asks the run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class StopRequest:
    is_set = False

    def set(self) -> None:
        self.is_set = True


@contextmanager
def on_sigterm(act: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one may handle signals.
        yield
        return
    usual = signal.signal(signal.SIGTERM, lambda number, frame: act())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
