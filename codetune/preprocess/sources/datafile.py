"""A file of records, local or remote."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from codetune.errors import CodetuneError, first_line

FORMATS = {".parquet": "parquet", ".jsonl": "json"}


@dataclass(frozen=True)
class DataFile:
    url: str  # A local path, or anything that fsspec opens.
    name: str  # Within its source; the ledger and messages use this, which holds no credential.
    size: int

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def open(self) -> Any:
        if self.is_local:
            return Path(self.url).open("rb")
        import fsspec

        filesystem, path = fsspec.core.url_to_fs(self.url)
        return filesystem.open(path, "rb", cache_type="none", size=self.size)

    @contextmanager
    def errors_named(self) -> Iterator[None]:
        """Gives a library's failure this file's name. One that may pass becomes a ConnectionError."""
        try:
            yield
        except (CodetuneError, MemoryError):
            raise
        except Exception as error:
            if not self.is_local and not isinstance(error, pa.ArrowInvalid | ValueError | FileNotFoundError):
                raise ConnectionError(f"{self.name} could not be fetched ({type(error).__name__})") from error
            raise CodetuneError(
                f"{self.name} cannot be read ({first_line(error)}). Get the file again, or leave it out."
            ) from error


def format_of(name: str) -> str | None:
    return FORMATS.get(posixpath.splitext(name.strip().lower())[1])
