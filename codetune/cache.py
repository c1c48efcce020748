"""The cache of remote shard folders and models. What no running process uses is evicted, the oldest first."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError

# Bytes. It does not follow the free disk, since all nodes must arrive at the same order.
USUAL_SIZE = 20 * 10**9

_ENTRY = re.compile(r"(?:[0-9a-f]{64}|model)-[0-9a-f]{16}")  # The folder may also hold things of the user's.
_USER = ".user-"  # A process locks a file of this name in each entry that it uses.
_held: dict[Path, Any] = {}  # This process's locks.


def root() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CODETUNE_CACHE") or caches / "codetune").expanduser().absolute()


def entry(name: str) -> Path:
    """Return a folder in the cache, safe from eviction until this process ends. Its first use also trims the cache."""
    import filelock  # Late, so that `--help` need not wait for asyncio.

    folder = root() / name
    if folder not in _held or not folder.exists():
        with naming_a_full_disk(), _locked():
            folder.mkdir(exist_ok=True)
            _held[folder] = filelock.FileLock(folder / f"{_USER}{os.urandom(8).hex()}", thread_local=False)
            _held[folder].acquire()
        evict(keeping=USUAL_SIZE)
    return folder


def evict(keeping: int) -> None:
    """Of the entries that nobody uses, keep the newest that fit into `keeping` bytes, and remove the older ones."""
    unused_bytes = 0
    with _locked():
        entries = [folder for folder in root().iterdir() if _ENTRY.fullmatch(folder.name)]
        newest_first = sorted(entries, key=lambda folder: folder.stat().st_mtime, reverse=True)
        for folder in newest_first:
            if not _is_in_use(folder):
                unused_bytes += size_of(folder)
                if unused_bytes > keeping:
                    shutil.rmtree(folder, ignore_errors=True)


def size_of(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):  # Another process may be clearing up.
            total += file.stat().st_size if file.is_file() else 0
    return total


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CodetuneError(
            f"The cache in {root()} is full ({error.strerror}). Set CODETUNE_CACHE to a larger disk, "
            "or give `train` a lower --cache-size."
        ) from None


def _locked() -> Any:
    import filelock

    root().mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(root() / ".lock", poll_interval=0.005)


def _is_in_use(folder: Path) -> bool:
    """Tell whether a live process holds a lock in an entry. The lock files of ended processes are removed."""
    import filelock

    if folder in _held:
        return True
    before = folder.stat()
    try:
        # A lock that can be taken has no holder. One that is held raises Timeout.
        for file in folder.glob(f"{_USER}*"):
            with filelock.FileLock(file, blocking=False):
                file.unlink(missing_ok=True)
        # Eviction goes by the folder's time, which removing the lock files has changed.
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    except (filelock.Timeout, PermissionError):
        return True
    return False
