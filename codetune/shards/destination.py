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
    """Lock `folder` and yield its work folder, which is removed at the end unless it holds unfinished work."""
    _refuse_foreign_files(folder)
    with working_in(folder) as work:
        ignore_in_git(folder, _ENTRIES)
        try:
            yield work
        finally:
            ignore_file = folder / GITIGNORE
            is_unused = not holds_work(folder) and set(folder.iterdir()) == {work, ignore_file}
            if is_unused and ignore_file.read_bytes() == IGNORE_ALL.encode():
                ignore_file.unlink()


@contextmanager
def working_in(folder: Path) -> Iterator[Path]:
    """Lock any folder and yield its work folder. After a failure that stays, if it holds anything."""
    work = folder / WORK
    with locked(folder, f"{WORK}/{_LOCK}"):
        try:
            yield work
        except BaseException:
            # Without a manifest, only the work folder says that files with our names are ours.
            is_half_written = not (folder / MANIFEST).exists() and any(
                (folder / name).exists() for name in FOLDERS
            )
            if not (is_half_written or has_unfinished_work(folder)):
                shutil.rmtree(work, ignore_errors=True)
            raise
        shutil.rmtree(work, ignore_errors=True)


def discard_work(folder: Path) -> None:
    """Remove unfinished work. A finished folder stays as it is, until `install` replaces it."""
    if not (folder / MANIFEST).exists():
        _remove_files(folder, keeping=set())
    empty_work_folder(folder)


def empty_work_folder(folder: Path) -> None:
    for path in (folder / WORK).iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


def install(folder: Path, staged: Path, paths: list[str]) -> None:
    """Move staged files into the folder, in the place of all that codetune wrote there before.

    The manifest goes first, so that a half-replaced folder never looks whole. After a crash this can be repeated.
    """
    if missing := [path for path in paths if not ((staged / path).exists() or (folder / path).exists())]:
        raise CodetuneError(
            f"{missing[0]} was deleted from the unfinished work in {folder}. Run the same command again."
        )
    (folder / MANIFEST).unlink(missing_ok=True)
    _remove_files(folder, keeping={folder / path for path in paths})
    for path in paths:
        if (staged / path).exists():
            (folder / path).parent.mkdir(exist_ok=True)
            (staged / path).replace(folder / path)


def holds_work(folder: Path) -> bool:
    """Tell whether the folder has shards or unfinished work."""
    return bool(our_files(folder)) or has_unfinished_work(folder)


def has_unfinished_work(folder: Path) -> bool:
    return any(path.name != _LOCK for path in (folder / WORK).iterdir())


def _remove_files(folder: Path, keeping: set[Path]) -> None:
    for path in set(our_files(folder)) - keeping:
        path.unlink()
    for name in FOLDERS:
        with suppress(OSError):  # It is not empty.
            (folder / name).rmdir()


def our_files(folder: Path) -> list[Path]:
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
    if taken := our_files(folder):
        raise CodetuneError(
            f"{taken[0]} is in the way, and no valid manifest says that codetune wrote it. "
            "Move it, or choose another folder."
        )
