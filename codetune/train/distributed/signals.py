"""SIGTERM, as schedulers send it before they kill a job, and Ctrl-C ask the run to save and stop."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from codetune.errors import CodetuneError
from codetune.progress import OnProgress, Progress

log = logging.getLogger(__name__)

_WHILE_WAITING = "SIGTERM stopped the run while it waited for shards. Carry on with --resume."


class StopRequest:
    def __init__(self, pass_on: Callable[[], None] = lambda: None) -> None:
        """`pass_on` is called at each request, so that a parent can forward it to its ranks."""
        self.is_set = False
        self.is_ctrl_c = False
        self.failure: CodetuneError | None = None  # Set by the trainer if a shard does not arrive.
        self._is_training = False
        self._is_waiting = False
        self._pass_on = pass_on

    def watching(self, on_progress: OnProgress) -> OnProgress:
        """Wrap `on_progress` to note whether steps are under way, since only then has Ctrl-C anything to save."""

        def watch(progress: Progress) -> None:
            if progress.unit == "steps":
                self._is_training = progress.done < (progress.total or 0)
            on_progress(progress)

        return watch

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle SIGTERM inside the block, and Ctrl-C too unless something else has changed its handler."""
        numbers = [signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            numbers.append(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()  # Only that one may handle signals.
        usual = {number: signal.signal(number, self._handle) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Surround a wait for the network, which a request to stop must cut short with a StoppedError."""
        self._is_waiting = True
        try:
            if self.is_set:
                raise StoppedError(_WHILE_WAITING)
            yield
        finally:
            self._is_waiting = False

    def _handle(self, number: int, frame: object) -> None:
        """Note a request to stop, and cut short any `waiting`. Ctrl-C raises at once if repeated or not training."""
        if number == signal.SIGINT:
            if self.is_ctrl_c or not self._is_training:
                raise KeyboardInterrupt
            self.is_ctrl_c = True
            log.warning("Saving a checkpoint after this step. Ctrl-C again stops at once.")
        self.is_set = True
        self._pass_on()
        if self._is_waiting:
            self._is_waiting = False
            raise StoppedError(_WHILE_WAITING)


class StoppedError(CodetuneError):
    """The run has saved and stopped, as it was asked to."""
