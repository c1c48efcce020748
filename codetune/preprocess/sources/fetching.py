"""A remote file that carries on where it was when the connection drops."""

import io
import time
from typing import Any

from codetune.errors import CodetuneError

_PAUSES = (1, 3, 10, 30)


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str, name: str, size: int, has_ranges: bool) -> None:
        """`size` is 0 if the server does not say."""
        self._url, self._name, self._size, self._has_ranges = url, name, size, has_ranges
        self._position = 0
        self._file: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._has_ranges

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        for pause in (*_PAUSES, None):
            try:
                data = self._read(len(buffer))
                break
            except Exception as error:  # Each client has errors of its own, and their text may hold a token.
                self._file = None
                if pause is None or isinstance(error, FileNotFoundError | PermissionError):
                    raise CodetuneError(
                        f"{self._name} could not be fetched ({type(error).__name__}). "
                        "Check the network, then run the same command again to carry on."
                    ) from error
                time.sleep(pause)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    def _read(self, count: int) -> bytes:
        if self._file is None:
            self._file = self._open()
        if self._has_ranges:
            self._file.seek(self._position)
        data: bytes = self._file.read(count)
        if count and not data and self._position < self._size:
            raise ConnectionError("The reply was cut short.")
        return data

    def _open(self) -> Any:
        import fsspec

        filesystem, path = fsspec.core.url_to_fs(self._url)
        if self._has_ranges:
            return filesystem.open(path, "rb", cache_type="none", size=self._size)
        file, skipped = filesystem.open(path, "rb", block_size=0), 0
        while skipped < self._position and (data := file.read(min(self._position - skipped, 1 << 20))):
            skipped += len(data)
        return file
