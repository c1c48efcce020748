"""Locks and clears an output folder, without touching files that codetune did not write."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import GITIGNORE, IGNORE_ALL, PARTIAL, ignore_in_git, locked
from codetune.shards.manifest import FOLDERS, LISTED_PATH, MANIFEST, WORK, read_manifest

_OURS = re.compile(rf"(?:manifest\.json|{LISTED_PATH.pattern})(?:\.\w+{PARTIAL})?")
_ENTRIES = re.compile("|".join([_OURS.pattern, *FOLDERS, re.escape(WORK)]))
_LOCK = "lock"


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Locks `folder` and yields its work folder, which is removed at the end unless it holds unfinished work."""
    work = folder / WORK
    _refuse_foreign_files(folder)
    with locked(folder, f"{WORK}/{_LOCK}"):
        ignore_in_git(folder, _ENTRIES)
        try:
            yield work
        finally:
            if not holds_work(folder) or (folder / MANIFEST).exists():
                shutil.rmtree(work, ignore_errors=True)
            ignore_file = folder / GITIGNORE
            if list(folder.iterdir()) == [ignore_file] and ignore_file.read_bytes() == IGNORE_ALL.encode():
                ignore_file.unlink()


def clear(folder: Path, but: Path | None = None) -> None:
    """Removes what codetune wrote, the manifest first, so that a half-cleared folder never looks whole."""
    (folder / MANIFEST).unlink(missing_ok=True)
    for path in _our_files(folder):
        path.unlink()
    for name in FOLDERS:
        with suppress(OSError):
            (folder / name).rmdir()
    for path in (folder / WORK).iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _LOCK and path != but:
            path.unlink()


def holds_work(folder: Path) -> bool:
    return bool(_our_files(folder)) or any(path.name != _LOCK for path in (folder / WORK).iterdir())


def remove_partial_files(folder: Path) -> None:
    for path in _our_files(folder):
        if path.name.endswith(PARTIAL):
            path.unlink()


def _our_files(folder: Path) -> list[Path]:
    paths = [*folder.glob("*"), *(path for name in FOLDERS for path in (folder / name).glob("*"))]
    return [path for path in paths if _OURS.fullmatch(path.relative_to(folder).as_posix())]


def _refuse_foreign_files(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CodetuneError(f"{folder} is a file. Name a folder to write into.")
    for name in (*FOLDERS, WORK):
        if (folder / name).is_symlink() or (folder / name).is_file():
            raise CodetuneError(f"{folder / name} is in the way: it is not a folder. Choose another folder.")
    if (folder / WORK).exists():
        return
    if (folder / MANIFEST).exists():
        with suppress(CodetuneError):
            read_manifest(folder)
            return
        raise CodetuneError(
            f"{folder / MANIFEST} is in the way: it is damaged, newer or another tool's, "
            "so nothing says what codetune wrote. Delete the folder if it holds only shards, or choose another."
        )
    if taken := _our_files(folder):
        raise CodetuneError(
            f"{taken[0]} is in the way, and no valid manifest says that codetune wrote it. "
            "Move it, or choose another folder."
        )
