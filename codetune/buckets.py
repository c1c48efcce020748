"""A path in a bucket, with those of pathlib's methods that writing a shard folder needs."""

import errno
import functools
import io
import posixpath
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from codetune.errors import CodetuneError
from codetune.network import explained, filesystem_of, redact_url, with_retries

T = TypeVar("T")

_READ_AHEAD = 2 << 20  # Bytes.


@dataclass(frozen=True, repr=False)
class RemotePath:
    """Each call asks the store afresh, is repeated after a passing fault, and fails as a CodetuneError."""

    url: str

    def __str__(self) -> str:
        return redact_url(self.url)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        is_root = "/" not in self.url.partition("://")[2]
        # The root is named by its host, which may come with a password, so its URL is redacted first.
        return posixpath.basename(str(self) if is_root else self.url)

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(posixpath.dirname(self.url))

    def absolute(self) -> "RemotePath":
        return self

    def exists(self) -> bool:
        """Tell whether there is a file, or any file below this path."""
        try:
            self.info()
        except FileNotFoundError:
            return False
        return True

    def info(self) -> dict[str, Any]:
        return self._call(lambda store, path: dict(store.info(path)))

    def iterdir(self) -> list["RemotePath"]:
        try:
            found = self._call(lambda store, path: store.ls(path, detail=False))
        except FileNotFoundError:
            return []
        return [self / name for name in map(posixpath.basename, found) if name]

    def files(self) -> dict[str, dict[str, Any]]:
        """Return what the store knows of each file below this path, by the path from here."""
        try:
            found = self._call(lambda store, path: store.find(path, detail=True))
        except FileNotFoundError:  # There is no such bucket.
            return {}
        _, root = filesystem_of(self.url)
        prefix = root.rstrip("/") + "/"
        return {
            name.removeprefix(prefix): info
            for name, info in sorted(found.items())
            if info["type"] == "file" and name.startswith(prefix) and not name.endswith("/")
        }

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._call(lambda store, path: bytes(store.cat_file(path, start=start, end=end)))

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(_Ranges(self), _READ_AHEAD)

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._call(lambda store, path: store.get_file(path, str(file)))

    def upload(self, file: Path, before_each_try: Callable[[], None] = lambda: None) -> None:
        """Store a local file here, whole or not at all. `before_each_try` may raise an error to stop the upload."""

        def put(store: Any, path: str) -> None:
            before_each_try()
            _make_parent(store, path)
            store.put_file(str(file), path)

        try:
            self._call(put)
        except FileNotFoundError:
            raise CodetuneError(f"{self} is in a bucket that does not exist. Make it first.") from None

    def replace(self, target: "RemotePath") -> None:
        """Move a file within the store, which copies it without sending it here."""

        def copy(store: Any, path: str) -> None:
            _, target_path = filesystem_of(target.url)
            _make_parent(store, target_path)
            store.cp_file(path, target_path)

        self._call(copy)
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        """Remove a file. A store does not say whether it was there."""
        try:
            self._call(lambda store, path: store.rm_file(path))
        except FileNotFoundError:
            return

    def remove_tree(self) -> None:
        """Remove a file, or all that lies below this path."""
        names = self.files()
        if names:
            self._call(lambda store, path: store.rm([f"{path}/{name}" for name in names]))
        else:
            self.unlink()

    def _call(self, action: Callable[[Any, str], T]) -> T:
        """Run `action(store, path)` with retries. All but a missing file or a full disk fail as CodetuneError."""
        store, path = filesystem_of(self.url, use_listings_cache=False)

        def attempt() -> T:
            try:
                return action(store, path)
            except FileNotFoundError:
                raise FileNotFoundError from None  # Dropping the cause keeps it from being retried.

        try:
            return with_retries(attempt)
        except FileNotFoundError:
            failure: Exception = FileNotFoundError(str(self))
        except CodetuneError:
            raise
        except Exception as error:  # Each client has errors of its own.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):  # This machine's disk is full.
                raise
            failure = explained(str(self), error)
        # Raised outside the handlers to drop the client's error, which may hold a credential that Dask would send on.
        raise failure


AnyPath = Path | RemotePath


class _Ranges(io.RawIOBase):
    """A remote file that can seek, and fetches each read as a range of bytes."""

    def __init__(self, path: RemotePath) -> None:
        self._path = path
        self._size: int = path.info()["size"]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        data = self._path.read_bytes(self._position, min(self._position + len(buffer), self._size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def on_this_machine(path: AnyPath) -> Path:
    """Return a local file or folder with the same content, which must no longer change."""
    return path if isinstance(path, Path) else _downloaded(path)[0]


@functools.lru_cache(256)
def _downloaded(path: RemotePath) -> tuple[Path, object]:
    """Download a file or a folder. Return the copy and its TemporaryDirectory, which the cache thus keeps alive."""
    temporary = tempfile.TemporaryDirectory(prefix="codetune-")
    copy = Path(temporary.name, path.name)
    names = list(filter(is_safe_name, path.files()))
    for name in names:
        (path / name).download(copy / name)
    if not names:  # Nothing lies below the path, so it is a single file.
        path.download(copy)
    return copy, temporary


def is_safe_name(name: str) -> bool:
    """Tell whether an object's name stays inside the folder that it is copied to."""
    return not {"", ".", ".."} & set(name.split("/")) and "\\" not in name


def _make_parent(store: Any, path: str) -> None:
    if "s3" not in store.protocol:  # There it would make a bucket, which is for the user to do.
        store.makedirs(posixpath.dirname(path), exist_ok=True)
