"""A shard folder, local or behind an fsspec URL, and the cache of remote files."""

import functools
import hashlib
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import filelock

from codetune import cache
from codetune.errors import CodetuneError, UsageError
from codetune.files import sha256_of, written_whole
from codetune.network import explained, filesystem_of, is_url, is_web_url, redact_url, with_retries
from codetune.progress import OnProgress, Progress, ignore_progress
from codetune.shards.manifest import (
    FOLDERS,
    LISTED_PATH,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    Manifest,
    inside,
    parse_manifest,
    read_manifest,
)

FETCHING_THREADS = 4
_BLOCK = 16 << 20
_LARGEST_OTHER_FILE = 2 << 30  # The manifest gives the size of shards only, and a server may never stop.

Expected = tuple[str | None, int | None]  # A file's SHA-256 and size, as far as they are known.


@dataclass(frozen=True)
class ShardFolder:
    """A place that holds shards or a model, or is to hold them. `name` is its path or URL as the user gave it."""

    name: str

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise UsageError("The name of a folder is empty. Pass a path or a URL.")
        if re.match(r"\w\w+:/(?!/)", self.name):
            raise UsageError(f"{self.name} looks like a URL with one slash. Write it with two.")

    def __str__(self) -> str:
        return redact_url(self.name).rstrip("/") or "/"

    @property
    def folder(self) -> Path | None:
        """Return the local path, or None if it is remote."""
        name = self.name.removeprefix("file://")
        return None if is_url(name) else Path(name).expanduser()

    @property
    def location(self) -> str:
        """Return a name that holds no credential, and works from any working folder."""
        return str(self.folder.resolve()) if self.folder else str(self)

    @property
    def label(self) -> str:
        """Return the last part of its name."""
        return self.folder.resolve().name if self.folder else str(self).rpartition("/")[2]

    @functools.cached_property
    def remote(self) -> tuple[Any, str]:
        """Return its file system, and its path there."""
        filesystem, path = filesystem_of(self.name, skip_instance_cache=True)
        return filesystem, path.rstrip("/")

    def manifest_bytes(self) -> bytes | None:
        """Return the manifest unparsed, cut at MAX_MANIFEST_BYTES, or None if there is none."""
        try:
            return next(self.blocks(MANIFEST, MAX_MANIFEST_BYTES), b"")
        except FileNotFoundError:
            return None

    def manifest(self) -> Manifest:
        if self.folder:
            return read_manifest(self.folder)
        if (content := self.manifest_bytes()) is None:
            raise CodetuneError(f"{self} has no manifest.json. Check the URL, and that you are logged in.")
        return parse_manifest(content, f"{self}/{MANIFEST}")

    def names(self) -> set[str]:
        """Return the paths in the folder that a manifest could list. A web server cannot be listed, so it has none."""
        if self.folder:
            found = [
                file.relative_to(self.folder).as_posix()
                for name in FOLDERS
                for file in self.folder.glob(f"{name}/*")
            ]
            return set(filter(LISTED_PATH.fullmatch, found))
        filesystem, root = self.remote
        if is_web_url(self.name):
            return set()
        found = []
        for folder in ("", *FOLDERS):
            with suppress(FileNotFoundError), self.errors_named():
                names = filesystem.ls(f"{root}/{folder}".rstrip("/"), detail=False)
                found += [posixpath.join(folder, posixpath.basename(name)) for name in names]
        return set(filter(LISTED_PATH.fullmatch, found))

    def blocks(self, path: str, size: int = _BLOCK) -> Iterator[bytes]:
        """Yield a file's bytes, or raise FileNotFoundError if it is not there."""
        with self.errors_named(path), self._open(path) as file:
            while block := _read_fully(file, size):
                yield block

    def sha256(self, path: str) -> str | None:
        """Return a file's checksum, or None if it is not there."""
        digest = hashlib.sha256()
        try:
            for block in self.blocks(path):
                digest.update(block)
        except FileNotFoundError:
            return None
        return digest.hexdigest()

    def fetch(self, path: str, expected: Expected, target: Path) -> None:
        """Copy a file to `target`, which appears only if the checksum is right or, if none is known, the size."""
        sha256, size = expected
        most_bytes = size or _LARGEST_OTHER_FILE
        digest = hashlib.sha256()
        try:
            with written_whole(target) as temporary, temporary.open("wb") as file:
                for block in self.blocks(path):
                    digest.update(block)
                    file.write(block)
                    if file.tell() > most_bytes:
                        break
                if not sha256 and file.tell() != size:
                    raise CodetuneError(
                        f"{self}/{path} changed while it was read. Run the same command again."
                    )
                if sha256 and digest.hexdigest() != sha256:
                    raise CodetuneError(
                        f"{self}/{path} is damaged (its checksum is not the manifest's). Get it again."
                    )
                file.flush()
        except FileNotFoundError as error:
            raise CodetuneError(f"{self}/{path} is missing. Get it again.") from error

    def fetch_with_retries(self, path: str, expected: Expected, target: Path) -> None:
        with_retries(lambda: self.fetch(path, expected, target), also_if_explained=True)

    @contextmanager
    def errors_named(self, path: str = "") -> Iterator[None]:
        """Turn a remote client's error into a CodetuneError that names the file. FileNotFoundError passes as it is."""
        try:
            yield
        except Exception as error:  # Each client has errors of its own.
            if self.folder or isinstance(error, CodetuneError | FileNotFoundError):
                raise
            raise explained(f"{self}/{path}", error) from error

    def _open(self, path: str) -> Any:
        if self.folder:
            return inside(self.folder, path).open("rb")
        filesystem, root = self.remote
        # The dummy size keeps fsspec from asking a web server for the real one. It would report any failure of that
        # request as a missing file.
        streaming = {"block_size": 0, "size": 1} if is_web_url(self.name) else {"cache_type": "none"}
        return filesystem.open(f"{root}/{path}", "rb", **streaming)


def local_files(
    place: ShardFolder, manifest: Manifest, paths: Iterable[str], on_progress: OnProgress = ignore_progress
) -> Path:
    """Return a local folder that has `paths`: the folder itself, or its copy in a cache that runs may share."""
    if place.folder:
        return place.folder
    # The fingerprint alone cannot name the copy: folders that share one may differ in bytes or chat template.
    listing_hash = hashlib.sha256(repr(sorted(manifest.listing.items())).encode()).hexdigest()
    folder = cache.entry(f"{manifest.fingerprint}-{listing_hash:.16}")
    paths = list(paths)

    def fetch(path: str) -> None:
        sha256, _ = manifest.listing[path]
        with cache.naming_a_full_disk(), cache_lock(folder, path):
            if not (folder / path).exists() or sha256_of(folder / path) != sha256:
                for partial_download in folder.glob(f"{path}.*"):  # Left by a run that was killed.
                    partial_download.unlink()
                place.fetch_with_retries(path, manifest.listing[path], folder / path)

    with ThreadPool(FETCHING_THREADS) as threads:  # Its threads do not hold up an exit.
        for done, _ in enumerate(threads.imap(fetch, paths), 1):
            on_progress(Progress("Fetching", done, len(paths), "files"))
    return folder


def cache_lock(folder: Path, path: str) -> filelock.BaseFileLock:
    """Return the lock under which a cached file is fetched, opened or evicted."""
    return filelock.FileLock(folder / f".{path.replace('/', '-')}.lock", poll_interval=0.005)


def _read_fully(file: Any, size: int) -> bytes:
    """Read `size` bytes, or up to the end of the file. A single read of a stream may return fewer."""
    data = bytearray()
    while len(data) < size and (part := file.read(min(size - len(data), _BLOCK))):
        data += part
    return bytes(data)
