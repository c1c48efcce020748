"""Atomic writes, locks and checksums."""

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from codetune.buckets import AnyPath, RemotePath
from codetune.errors import CodetuneError

log = logging.getLogger(__name__)

PARTIAL = ".partial"
GITIGNORE = ".gitignore"
IGNORE_ALL = "# Written by codetune.\n*\n"


@contextmanager
def written_whole(path: AnyPath) -> Iterator[Path]:
    """Yield a temporary path that takes `path`'s name only if the block succeeds.

    The bytes reach the disk first, so that a power cut cannot leave an empty file either.
    """
    if isinstance(path, RemotePath):
        with tempfile.TemporaryDirectory(prefix="codetune-") as folder:
            yield Path(folder, path.name)
            path.upload(Path(folder, path.name))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}{PARTIAL}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: AnyPath, text: str) -> None:
    with written_whole(path) as temporary:
        temporary.write_bytes(text.encode())


def entries_of(folder: AnyPath) -> list[AnyPath]:
    """Return what is in a folder, which is nothing if there is none."""
    return list(folder.iterdir() if isinstance(folder, RemotePath) else folder.glob("*"))


def remove_tree(path: AnyPath) -> None:
    """Remove a file or a folder, if it is there."""
    if isinstance(path, RemotePath):
        path.remove_tree()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Rename a file that the user made from an earlier model, so that nothing takes it for the present one."""
    names = (path.with_name(f"{path.name}.old{number}") for number in itertools.count(1))
    free = next(name for name in names if not name.exists())
    path.rename(free)
    log.warning("%s was made from the earlier model, and is now %s.", path.name, free.name)


def follow_umask(folder: Path) -> None:
    """Give weight files their folder's read and write permissions, since safetensors lets only the owner read."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):  # Some file systems have no modes.
            path.chmod(folder.stat().st_mode & 0o666)


@contextmanager
def locked(folder: Path, lock: str) -> Iterator[None]:
    """Keep a second writer out of `folder`. `lock` is a path inside it."""
    import filelock  # Late, so that `--help` need not wait for asyncio.

    (folder / lock).parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / lock, blocking=False).acquire()
    except filelock.Timeout:
        raise CodetuneError(
            f"Another run is writing {folder}. Wait for it, or choose another folder."
        ) from None
    with held:
        yield


def ignore_in_git(folder: Path, our_names: re.Pattern[str]) -> None:
    """Write a .gitignore that hides the whole folder, unless it has a filled one or a name outside `our_names`."""
    ignore_file = folder / GITIGNORE
    if ignore_file.is_symlink() or (ignore_file.exists() and ignore_file.stat().st_size):
        return
    if all(entry == ignore_file or our_names.fullmatch(entry.name) for entry in folder.iterdir()):
        ignore_file.write_text(IGNORE_ALL)


def read_json(path: Path) -> dict[str, Any]:
    """Return a file of settings, which is empty if there is none."""
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def sha256_of(path: AnyPath) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
