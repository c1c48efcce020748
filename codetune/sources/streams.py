"""Reads a local or a remote file, and fails if it is no longer the one that was listed."""

import io
import os
from typing import Any

from codetune.errors import CodetuneError
from codetune.network import Version, explained, filesystem_of, has_changed, is_web_url, with_retries

Stamp = tuple[int, int]  # A file's size, and when it was last modified.

_SKIPPED_AT_ONCE = 1 << 20  # Bytes.


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


class UnchangingFile(io.FileIO):
    """A local file that is checked after each read, so that nothing of a changed file reaches the work."""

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


class RemoteFile(io.RawIOBase):
    """A remote file that resumes after a dropped connection."""

    def __init__(self, url: str, name: str, size: int, version: Version) -> None:
        """`name` is for messages, and `size` is 0 if the server does not say.

        `version` is the ETag or the like from when the file was listed. It is empty if the URL names a commit.
        """
        self._url = url
        self._name = name
        self._size = size
        self._version = version
        self._position = 0
        self._file: Any = None
        self._held = b""  # The prefetched bytes, which start at `_held_from`.
        self._held_from = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return not is_web_url(self._url)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def prefetch(self, start: int, end: int) -> None:
        """Fetch a range at once, so that reads within it take no request."""
        self.seek(start)
        self._held = self.read(end - start) or b""
        self._held_from = start

    def readinto(self, buffer: Any) -> int:
        """Copy from the prefetched bytes if they cover the whole read, and otherwise ask the server."""
        start = self._position - self._held_from
        if 0 <= start <= len(self._held) - len(buffer):
            buffer[:] = memoryview(self._held)[start : start + len(buffer)]
            self._position += len(buffer)
            return len(buffer)
        try:
            data = with_retries(lambda: self._read(len(buffer)))
        except CodetuneError:
            raise
        except Exception as error:
            failure = explained(self._name, error)
        else:
            buffer[: len(data)] = data
            self._position += len(data)
            return len(data)
        # Raised outside `except`, or Dask would send the original error, with its access token, over the network.
        raise failure

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    def _read(self, count: int) -> bytes:
        """Make one attempt to read at the current position. After a failure, the next attempt opens the file anew."""
        try:
            self._file = self._file or self._open()
            if self.seekable():
                self._file.seek(self._position)
            data: bytes = self._file.read(count)
            if count and not data and self._position < self._size:
                raise ConnectionError("The reply was cut short.")
        except Exception:
            self._file = None
            filesystem, _ = filesystem_of(self._url)
            filesystem.invalidate_cache()  # The Hub's cache remembers a refusal, even after a login.
            raise
        return data

    def _open(self) -> Any:
        """Open the file, unless it has changed. One that cannot seek is read up to the current position."""
        filesystem, path = filesystem_of(self._url)
        if self._version:
            filesystem.invalidate_cache(path)
            if has_changed(self._version, filesystem.info(path)):
                raise CodetuneError(
                    f"{self._name} changed while it was being read. Start again with --overwrite, or download it."
                )
        if self.seekable():
            # When given no size, s3fs looks up the ETag, and then fails any read after the file has changed.
            return filesystem.open(path, "rb", cache_type="none", size=None if self._version else self._size)
        file = filesystem.open(path, "rb", block_size=0, size=self._size or 1)
        skipped = 0
        while skipped < self._position:
            data = file.read(min(self._position - skipped, _SKIPPED_AT_ONCE))
            if not data:
                break
            skipped += len(data)
        return file
