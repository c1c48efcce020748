"""Locks and clears an output folder, on a disk or in a bucket, without touching files that codetune did not write."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from codetune.buckets import AnyPath, RemotePath
from codetune.errors import CodetuneError
from codetune.files import GITIGNORE, IGNORE_ALL, PARTIAL, entries_of, ignore_in_git, locked, remove_tree
from codetune.leases import Lease, is_lease
from codetune.shards.manifest import FOLDERS, LISTED_PATH, MANIFEST, WORK, read_manifest

_OURS = re.compile(rf"(?:manifest\.json|{LISTED_PATH.pattern})(?:\.\w+{PARTIAL})?")
_ENTRIES = re.compile("|".join([_OURS.pattern, *FOLDERS, re.escape(WORK)]))
_LOCK = "lock"
_THREADS = 16  # In a bucket, each move is two requests.


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Lock `folder`, hide it from git, and yield its work folder as `working_in` does.

    The folder is refused if writing there could replace something that codetune did not write.
    """
    if folder.exists() and not folder.is_dir():
        raise CodetuneError(f"{folder} is a file. Name a folder to write into.")
    for name in (*FOLDERS, WORK):
        if (folder / name).is_symlink() or (folder / name).is_file():
            raise CodetuneError(f"{folder / name} is in the way: it is not a folder. Choose another folder.")
    _refuse_foreign_files(folder, is_begun=(folder / WORK).exists())
    with working_in(folder) as work:
        ignore_in_git(folder, _ENTRIES)
        try:
            yield work
        finally:
            _unignore_if_unused(folder)


def _unignore_if_unused(folder: Path) -> None:
    """Remove codetune's own .gitignore from a folder into which nothing else was written."""
    ignore_file = folder / GITIGNORE
    is_unused = not holds_work(folder) and set(folder.iterdir()) == {folder / WORK, ignore_file}
    if is_unused and ignore_file.read_bytes() == IGNORE_ALL.encode():
        ignore_file.unlink()


@contextmanager
def claim_anywhere(folder: AnyPath) -> Iterator[Callable[[], None]]:
    """Keep other writers out of a folder on a disk or in a bucket, and clear its work folder after success.

    Yields a function that raises an error if another writer has taken over, which can happen only in a bucket.
    """
    if isinstance(folder, Path):
        with claim(folder):
            yield lambda: None
        return
    _refuse_foreign_files(folder, is_begun=bool((folder / WORK).files()))
    with Lease(folder / WORK).held() as lease:
        yield lease.check
        empty_work_folder(folder)


@contextmanager
def working_in(folder: Path) -> Iterator[Path]:
    """Lock a folder and yield its work subfolder, which is removed at the end unless a failure left work to resume."""
    work = folder / WORK
    with locked(folder, f"{WORK}/{_LOCK}"):
        try:
            yield work
        except BaseException:
            # Until there is a manifest, the work folder is the next run's only proof that codetune wrote the files.
            has_manifest = (folder / MANIFEST).exists()
            is_half_written = not has_manifest and any((folder / name).exists() for name in FOLDERS)
            if not (is_half_written or has_unfinished_work(folder)):
                remove_tree(work)
            raise
        remove_tree(work)


def discard_work(folder: AnyPath) -> None:
    """Remove unfinished work. A finished folder stays as it is, until `install` replaces it."""
    if not (folder / MANIFEST).exists():
        _remove_files(folder, keeping=set())
    empty_work_folder(folder)


def empty_work_folder(folder: AnyPath) -> None:
    for path in entries_of(folder / WORK):
        if path.name != _LOCK and not is_lease(path.name):
            remove_tree(path)


def install(
    folder: AnyPath, staged: AnyPath, paths: list[str], check_claim: Callable[[], None] = lambda: None
) -> None:
    """Move `paths` from `staged` into the folder, in the place of all that codetune wrote there before.

    The old manifest is removed first, so that a half-replaced folder never looks whole. After a crash this can be
    repeated, so each of `paths` may be either still staged or already moved. `check_claim` raises an error if
    another writer has taken the folder over.
    """
    still_staged = our_files(staged)
    if missing := sorted(set(paths) - still_staged - our_files(folder)):
        raise CodetuneError(
            f"{missing[0]} was deleted from the unfinished work in {folder}. Run the same command again."
        )

    def move(path: str) -> None:
        check_claim()
        _move(staged / path, folder / path)

    check_claim()
    (folder / MANIFEST).unlink(missing_ok=True)
    _remove_files(folder, keeping=set(paths))
    with ThreadPoolExecutor(_THREADS if isinstance(folder, RemotePath) else 1) as threads:
        list(threads.map(move, sorted(still_staged.intersection(paths))))


def holds_work(folder: Path) -> bool:
    """Tell whether the folder has shards or unfinished work."""
    return bool(our_files(folder)) or has_unfinished_work(folder)


def has_unfinished_work(folder: Path) -> bool:
    return any(path.name != _LOCK for path in (folder / WORK).iterdir())


def our_files(folder: AnyPath) -> set[str]:
    """Return the paths in a folder that have the names of codetune's files."""
    paths = [path.name for path in entries_of(folder)]
    paths += [f"{name}/{path.name}" for name in FOLDERS for path in entries_of(folder / name)]
    return set(filter(_OURS.fullmatch, paths))


def _move(file: AnyPath, target: AnyPath) -> None:
    if isinstance(target, Path):
        target.parent.mkdir(exist_ok=True)
    file.replace(target)  # type: ignore[arg-type]  # Both are of one kind.


def _remove_files(folder: AnyPath, keeping: set[str]) -> None:
    for path in our_files(folder) - keeping:
        (folder / path).unlink()
    if isinstance(folder, Path):
        for name in FOLDERS:
            with suppress(OSError):  # It is not empty.
                (folder / name).rmdir()


def _refuse_foreign_files(folder: AnyPath, is_begun: bool) -> None:
    """Refuse files with codetune's names, unless begun work or a valid manifest shows that codetune wrote them."""
    if is_begun:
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
            f"{folder / min(taken)} is in the way, and no valid manifest says that codetune wrote it. "
            "Move it, or choose another folder."
        )
