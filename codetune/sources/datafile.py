"""Opens a file of records, local or remote, with decompression and transcoding to UTF-8."""

import codecs
import functools
import io
import json
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from codetune.errors import CodetuneError, first_line
from codetune.network import Version, is_web_url
from codetune.sources.document import Document
from codetune.sources.streams import RemoteFile, Stamp, UnchangingFile
from codetune.units import size_text

TEXT_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".jsonlines": "json",
    ".json": "json",
    ".traj": "json",  # SWE-agent's transcripts.
    ".csv": "csv",
    ".tsv": "csv",
}
FORMATS = {".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow", **TEXT_FORMATS}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}

# Code shrinks 5 to 10 times. Beyond the allowance, a file that grows more than this is refused.
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 256_000_000

_LARGEST_LFS_POINTER = 200
_BUFFER = 1 << 19
_REMOTE_BUFFER = 4 << 20


@dataclass(frozen=True)
class DataFile:
    url: str  # A local path, or anything that fsspec opens.
    name: str  # Within its source; the ledger and messages use this, which holds no credential.
    size: int
    encoding: str = "utf-8"
    version: Version | Stamp = ()  # What its store said of it when it was listed.
    is_encoding_named: bool = False  # Then a record in another one is dropped, and the file is read.

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_text(self) -> bool:
        return format_of(self.name) in TEXT_FORMATS.values()

    @property
    def is_plain(self) -> bool:
        """Tell whether a worker can read any range of its text by itself."""
        return self.is_local and self.encoding == "utf-8" and not _compression_of(self.name)

    @property
    def is_on_the_web(self) -> bool:
        """A web server need not serve ranges, so its files are only read from start to end."""
        return is_web_url(self.url)

    def open(self) -> Any:
        if self.is_on_the_web:
            return Path(_downloaded(self).name).open("rb")
        return self._from_the_start()

    @contextmanager
    def text(self) -> Iterator[tuple[io.BufferedReader, Any]]:
        """Yield two streams: the text in UTF-8 without a BOM, and the raw file under it, whose `tell` is progress."""
        # Arrow decompresses 64 kB at a time, and each read of a remote file is a request.
        ahead = 1 if self.is_local else _REMOTE_BUFFER
        with self.errors_named(), io.BufferedReader(self._from_the_start(), ahead) as stored:
            stream = self._decompressed(stored)
            if self.encoding != "utf-8":
                stream = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), self.encoding, "utf-8")
            with io.BufferedReader(stream, _BUFFER) as text:
                if text.peek(3).startswith(codecs.BOM_UTF8):
                    text.read(3)
                yield text, stored

    def with_encoding(self, chosen: str | None) -> "DataFile":
        """Return the file with the `chosen` encoding, or else the one its first bytes show. Refuse an LFS pointer."""
        self._refuse_lfs_pointer()
        if not self.is_text:
            return self
        if chosen:
            return replace(
                self, encoding=codecs.lookup(chosen).name.removesuffix("-sig"), is_encoding_named=True
            )
        with self.text() as (text, _):
            return replace(self, encoding=json.detect_encoding(text.read(4)).removesuffix("-sig"))

    def undecodable(self, location: str) -> Document:
        """Return a dropped document for an undecodable record if the user named the encoding, or else raise."""
        if not self.is_encoding_named:
            raise CodetuneError(
                f"{location} is not Unicode. Name the file's --encoding, such as cp1252 or gb18030. "
                "If it is UTF-8 with a few damaged records, --encoding utf-8 drops those."
            )
        return Document(location, dropped="undecodable")

    def _refuse_lfs_pointer(self) -> None:
        if 0 < self.size <= _LARGEST_LFS_POINTER:
            with self.errors_named(), self._from_the_start() as stream:
                if is_lfs_pointer(stream.read(self.size)):
                    raise CodetuneError(
                        f"{self.name} is only a Git LFS pointer. Fetch it with `git lfs pull`."
                    )

    def check_expansion(self, stored: int, expanded: int) -> None:
        if expanded > EXPANSION_ALLOWANCE + MAX_EXPANSION * stored:
            raise CodetuneError(
                f"{self.name} expands to over {size_text(expanded)}, more than {MAX_EXPANSION} times its size. "
                "If it is sound, save it without compression."
            )

    @contextmanager
    def errors_named(self) -> Iterator[None]:
        """Turn an error in reading into a CodetuneError that names this file."""
        try:
            yield
        except (CodetuneError, MemoryError):
            raise
        except UnicodeError as error:
            raise CodetuneError(f"{self.name} is not all {self.encoding}. Name its --encoding.") from error
        except Exception as error:
            raise CodetuneError(
                f"{self.name} cannot be read ({first_line(error)}). Get the file again, or leave it out."
            ) from error

    def _from_the_start(self) -> Any:
        if self.is_local:
            return UnchangingFile(self.url, self.version)
        return RemoteFile(self.url, self.name, self.size, cast(Version, self.version))

    def _decompressed(self, stored: Any) -> Any:
        if compression := _compression_of(self.name):
            return _Bounded(pa.CompressedInputStream(pa.PythonFile(stored, "r"), compression), stored, self)
        return stored


class _Bounded(io.RawIOBase):
    """A decompressed stream that refuses to grow without bounds."""

    def __init__(self, expanding: Any, stored: Any, file: DataFile) -> None:
        self._expanding = expanding
        self._stored = stored
        self._file = file
        self._count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._expanding.readinto(buffer)
        self._count += count
        self._file.check_expansion(self._stored.tell(), self._count)
        return count


@functools.lru_cache(1)
def _downloaded(file: DataFile) -> Any:
    """Return a temporary copy of a file, which is deleted when the next one is fetched."""
    copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with file._from_the_start() as stream:
        shutil.copyfileobj(stream, copy, _BUFFER)
    copy.flush()
    return copy


def is_lfs_pointer(content: bytes) -> bool:
    return content.startswith(b"version https://git-lfs.github.com/spec/")


def format_of(name: str) -> str | None:
    """Return the format of a file of records by its name, or None if it is no such file."""
    stem, extension = posixpath.splitext(name.strip().lower())
    if extension in (*COMPRESSIONS, ".txt"):  # Editors and browsers add .txt.
        return TEXT_FORMATS.get(posixpath.splitext(stem)[1])
    return FORMATS.get(extension)


def _compression_of(name: str) -> str | None:
    return COMPRESSIONS.get(posixpath.splitext(name.strip().lower())[1])
