"""Reads a local file only while it is the one that was listed and hashed."""

import io
import os
from typing import Any

from codetune.errors import CodetuneError

Stamp = tuple[int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


class UnchangingFile(io.FileIO):
    """Each read is checked after it, so nothing of a changed file reaches the unfinished work."""

    def __init__(self, path: str, stamp: tuple[Any, ...]) -> None:
        super().__init__(path)
        self._stamp = stamp

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._check()
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any, /) -> Any:
        count = super().readinto(buffer)
        self._check()
        return count

    def _check(self) -> None:
        if stamp_of(os.fstat(self.fileno())) != self._stamp:
            raise CodetuneError(
                f"{self.name} changed while it was being read. Once it is at rest, run again with --overwrite."
            )
