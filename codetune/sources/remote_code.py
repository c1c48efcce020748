"""A folder of source files in a bucket. It is copied to this machine, and judged there like any other folder."""

import atexit
import logging
import posixpath
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from codetune.buckets import RemotePath, is_safe_name
from codetune.errors import CodetuneError
from codetune.progress import OnProgress
from codetune.sources.formats import notebooks
from codetune.sources.local import open_local
from codetune.sources.settings import SourceSettings
from codetune.sources.unit import Chunk, Source, preloaded_chunk
from codetune.units import counted

log = logging.getLogger(__name__)

_THREADS = 16


def open_remote_code(
    url: str, split: str, settings: SourceSettings, on_checksums: OnProgress | None
) -> Source:
    place = RemotePath(url.rstrip("/"))
    temporary = tempfile.TemporaryDirectory(prefix="codetune-")
    atexit.register(temporary.cleanup)
    folder = Path(temporary.name, place.name)
    _copy(place, folder, largest=max(settings.max_document_bytes, notebooks.LARGEST))
    source = open_local(str(folder), split, settings, on_checksums, out=None)

    def chunks() -> Iterator[Chunk]:
        """Yield chunks that carry their text, since a worker on another machine does not have the copy."""
        for chunk in source.chunks():
            yield preloaded_chunk(list(chunk.read()), chunk.size, chunk.layout)

    return replace(source, chunks=chunks)


def _copy(place: RemotePath, folder: Path, largest: int) -> None:
    """Download a remote folder. A file of over `largest` bytes becomes a blank of its size, and .git stays empty."""
    sizes = {name: info["size"] for name, info in place.files().items()}
    if odd := [name for name in sizes if not is_safe_name(name)]:
        raise CodetuneError(
            f"{place} has an object named {odd[0]!r}, which no file can be. Rename or remove it."
        )
    log.info("Fetching %s from %s.", counted(len(sizes), "file"), place)

    def copy_file(name: str) -> None:
        checkout, in_git, _ = f"/{name}".partition("/.git/")
        if in_git:  # An empty .git still marks a repository, and gives git no stranger's settings to run.
            (folder / checkout.lstrip("/") / ".git").mkdir(parents=True, exist_ok=True)
        elif sizes[name] > largest:  # Only its size counts, by which it is dropped.
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                file.truncate(sizes[name])
        elif posixpath.basename(name) != ".git":
            (place / name).download(folder / name)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(copy_file, sizes))
