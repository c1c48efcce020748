"""Keeps a second writer out of a folder in a bucket.

Not every store honours a conditional write, and some ignore the condition without a word. So each writer puts down a
file of its own and then lists them all. Of two writers, at least one sees the other. A writer keeps changing its
file, so that one which was killed is known by its silence, without any trust in clocks.
"""

import logging
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from codetune.buckets import RemotePath
from codetune.errors import CodetuneError
from codetune.files import write_text

log = logging.getLogger(__name__)

SECONDS_OF_SILENCE = 30.0  # After so long, a writer counts as dead.
_RENEWALS = 6  # How often a live writer changes its file in that time.
_PREFIX = "lock-"


def is_lease(name: str) -> bool:
    return name.startswith(_PREFIX)


class Lease:
    """One writer's claim on a folder: a file in its work folder, whose content the writer keeps changing."""

    def __init__(self, work: RemotePath) -> None:
        """`work` is the work folder inside the folder that is to be written."""
        self._work = work
        self._file = work / f"{_PREFIX}{os.urandom(8).hex()}"
        self._is_over = threading.Event()
        self._renewed = 0.0  # The time at which the last successful write of the file began.

    @contextmanager
    def held(self) -> Iterator["Lease"]:
        self._acquire()
        renewing = threading.Thread(target=self._keep_renewing, daemon=True)
        renewing.start()
        try:
            yield self
        finally:
            self._is_over.set()
            renewing.join(SECONDS_OF_SILENCE)
            with suppress(CodetuneError):  # A file that is left behind expires by itself.
                self._file.unlink()

    def check(self) -> None:
        """Raise an error if the lease is lost, as when another writer took this one for dead during an outage.

        The store is asked only if the last renewal is old, so the check is cheap enough to precede each file.
        """
        if time.monotonic() - self._renewed < SECONDS_OF_SILENCE / 2:
            return
        if not self._file.exists() or self._others():
            raise CodetuneError(
                f"Another run has begun to write {self._work.parent}. Wait for it, then run the same command again."
            )

    def _acquire(self) -> None:
        while True:
            self._renew()
            others = self._others()
            if not others:
                return
            self._file.unlink()
            self._wait_for(others)

    def _wait_for(self, others: dict[RemotePath, bytes]) -> None:
        """Wait for the lease files `others` to go, and delete them if time runs out. Raise an error if one changes."""
        log.info(
            "Waiting up to %d s to learn if another run writes %s.", SECONDS_OF_SILENCE, self._work.parent
        )
        deadline = time.monotonic() + SECONDS_OF_SILENCE
        while time.monotonic() < deadline:
            # Two writers that have both made way must not come back at the same moment.
            time.sleep(random.uniform(0, SECONDS_OF_SILENCE / _RENEWALS))
            now = self._others()
            if any(now[file] != others[file] for file in now.keys() & others.keys()):
                raise CodetuneError(
                    f"Another run is writing {self._work.parent}. Wait for it, or choose another place."
                )
            if now.keys().isdisjoint(others):
                return
        for file in others:
            file.unlink()

    def _others(self) -> dict[RemotePath, bytes]:
        """Return the lease file of each other writer, with its present content."""
        found = {}
        for file in self._work.iterdir():
            if is_lease(file.name) and file != self._file:
                with suppress(FileNotFoundError):
                    found[file] = file.read_bytes()
        return found

    def _renew(self) -> None:
        started = time.monotonic()
        write_text(self._file, os.urandom(8).hex())
        self._renewed = started

    def _keep_renewing(self) -> None:
        while not self._is_over.wait(SECONDS_OF_SILENCE / _RENEWALS):
            with suppress(CodetuneError):  # `check` will tell whether an outage has cost the lease.
                if not self._file.exists():
                    return
                self._renew()
