"""The one way in which shards and models are copied between any two places.

A file that is already right is kept. The marker is the file without which nothing opens the folder: manifest.json, or
a model's config.json. It is removed first and written last, so that a half-replaced folder never looks whole.
"""

import hashlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from codetune.errors import CodetuneError, UsageError
from codetune.files import set_aside, sha256_of
from codetune.progress import OnProgress, Progress
from codetune.shards import destination
from codetune.shards.folder import Expected, ShardFolder
from codetune.shards.transfer.uploading import Kind, Uploader

# The Hub makes a commit of each batch, and limits commits.
_BATCH_FILES = 50
_BATCH_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Parcel(ABC):
    """The files to copy, and what may be replaced by them."""

    kind: ClassVar[Kind]
    marker: ClassVar[str]
    made_by_users: ClassVar[frozenset[str]] = frozenset()  # These are set aside, and never deleted.

    source: ShardFolder
    listing: dict[str, Expected]  # In the order of writing, which ends with the marker.
    overwrite: bool

    @abstractmethod
    def claim(self, folder: Path) -> AbstractContextManager[Path]:
        """Lock a local target, and yield its work folder."""

    @abstractmethod
    def names_at(self, target: ShardFolder) -> set[str]:
        """Return the paths at the target that belong to a folder of this kind."""

    @abstractmethod
    def outdated(self, target: ShardFolder, present: set[str], right: set[str], is_begun: bool) -> set[str]:
        """Return the present paths that must go, or raise an error if they may not.

        `right` are those that already match the source. `is_begun` says that this same copy was cut short there.
        """

    def is_at(self, place: ShardFolder, path: str) -> bool:
        """Tell whether a place already has the parcel's version of a file."""
        if path not in self.listing or not (found := place.sha256(path)):
            return False
        listed, _ = self.listing[path]
        return found == (listed or self.source.sha256(path))  # A model's listing has no checksums.


def require_two_places(source: ShardFolder, target: ShardFolder) -> None:
    if source.location == target.location:
        raise UsageError(f"{source} is both the source and the target. Name another target.")


def deliver(parcel: Parcel, target: ShardFolder, public: bool, on_progress: OnProgress) -> None:
    """Copy a parcel to a target, while other writers are kept out. `public` allows a public Hub repository."""
    if target.folder:
        with parcel.claim(target.folder) as work:
            _to_folder(parcel, target.folder, work, on_progress)
    else:
        uploader = Uploader(target, parcel.kind)
        uploader.prepare(public)
        with uploader.alone() as check_alone:
            _to_remote(parcel, target, uploader, check_alone, on_progress)


def _compare(
    parcel: Parcel, target: ShardFolder, is_begun: bool, on_progress: OnProgress
) -> tuple[list[str], list[str]]:
    """Return the paths to write, with the marker last, and the paths to remove, with the marker first."""
    present = parcel.names_at(target)
    right = set()
    for done, path in enumerate(sorted(present)):
        on_progress(Progress("Comparing", done, len(present), "files"))
        if parcel.is_at(target, path):
            right.add(path)
    outdated = parcel.outdated(target, present, right, is_begun)
    if not outdated and right == parcel.listing.keys():
        return [], []
    new = [path for path in parcel.listing if path not in right or path == parcel.marker]
    old_marker = [parcel.marker] if parcel.marker in present else []
    old = [*old_marker, *sorted(outdated - {parcel.marker})]
    return new, old


def _to_folder(parcel: Parcel, folder: Path, work: Path, on_progress: OnProgress) -> None:
    """Copy to a local folder. All new files are staged in the work folder before any old one is touched."""
    # The staging folder is named after the parcel, so that a second try at the same copy finds the first one's files.
    digest = hashlib.sha256(repr(parcel.listing).encode()).hexdigest()
    staged = work / f"copy-{digest:.16}"
    is_begun = staged.exists() and not (folder / parcel.marker).exists()
    new, old = _compare(parcel, ShardFolder(str(folder)), is_begun, on_progress)
    if not staged.exists():
        if destination.has_unfinished_work(folder) and not parcel.overwrite:
            raise CodetuneError(
                f"{folder} holds unfinished work. Pass --overwrite, or choose another folder."
            )
        destination.empty_work_folder(folder)
        staged.mkdir()
    for done, path in enumerate(new):
        on_progress(Progress("Copying", done, len(new), "files"))
        if not parcel.is_at(ShardFolder(str(staged)), path):
            parcel.source.fetch(path, parcel.listing[path], staged / path)
    _swap_in(parcel, staged, folder, new, old)


def _swap_in(parcel: Parcel, staged: Path, folder: Path, new: list[str], old: list[str]) -> None:
    """Take the old files away, move the staged ones in, and remove the subfolders that this has emptied."""
    for path in old:
        if path in parcel.made_by_users:
            set_aside(folder / path)
        else:
            (folder / path).unlink()
    for path in new:
        (folder / path).parent.mkdir(exist_ok=True)
        (staged / path).replace(folder / path)
    for inner in {(folder / path).parent for path in old} - {folder}:
        if not any(inner.iterdir()):
            inner.rmdir()


def _to_remote(
    parcel: Parcel,
    target: ShardFolder,
    uploader: Uploader,
    check_alone: Callable[[], None],
    on_progress: OnProgress,
) -> None:
    """Upload what the target lacks and remove what is outdated. `check_alone` fails if another writer has come."""
    new, old = _compare(parcel, target, is_begun=False, on_progress=on_progress)
    if not new:
        return
    if theirs := parcel.made_by_users.intersection(old):
        raise CodetuneError(f"{target}/{min(theirs)} was made from the earlier model. Move it away first.")
    if uploader.replaces_at_once:
        _replace_in_one_commit(parcel, new, old, uploader, on_progress)
    else:
        check_alone()
        uploader.remove(old)
        _upload_in_batches(parcel, new, target, uploader, check_alone, on_progress)


def _replace_in_one_commit(
    parcel: Parcel, new: list[str], old: list[str], uploader: Uploader, on_progress: OnProgress
) -> None:
    with tempfile.TemporaryDirectory() as staged:
        local_source = parcel.source.folder
        if not local_source:
            local_source = Path(staged)
            _fetch(parcel, new, local_source)
        on_progress(Progress("Copying", 0, len(new), "files"))
        uploader.replace(local_source, new, old)


def _upload_in_batches(
    parcel: Parcel,
    new: list[str],
    target: ShardFolder,
    uploader: Uploader,
    check_alone: Callable[[], None],
    on_progress: OnProgress,
) -> None:
    """Upload the paths `new`, and read each batch back to check it. The marker goes last, in a batch of its own."""
    done = 0
    *contents, marker = new
    for batch in [*_batches(contents, parcel), [marker]]:
        on_progress(Progress("Copying", done, len(new), "files"))
        with tempfile.TemporaryDirectory() as staged:
            _fetch(parcel, batch, Path(staged))
            uploader.put(Path(staged), batch, check_alone)
            damaged = [path for path in batch if target.sha256(path) != sha256_of(Path(staged, path))]
        check_alone()
        if damaged:
            uploader.remove(damaged)
            raise CodetuneError(f"{target}/{damaged[0]} did not arrive whole. Run the same command again.")
        done += len(batch)


def _fetch(parcel: Parcel, paths: list[str], folder: Path) -> None:
    for path in paths:
        parcel.source.fetch(path, parcel.listing[path], folder / path)


def _batches(paths: list[str], parcel: Parcel) -> Iterator[list[str]]:
    """Yield the paths in groups, each closed once it has enough files or bytes. An unknown size counts as 0."""
    batch: list[str] = []
    batch_bytes = 0
    for path in paths:
        _, size = parcel.listing[path]
        batch.append(path)
        batch_bytes += size or 0
        if batch_bytes >= _BATCH_BYTES or len(batch) >= _BATCH_FILES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch
