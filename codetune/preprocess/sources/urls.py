"""A file, folder or glob behind a URL: https://, s3://, hf:// or whatever else fsspec reaches."""

import glob
import posixpath
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import fsspec

from codetune.errors import CodetuneError
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources import records
from codetune.preprocess.sources.datafile import DataFile, format_of
from codetune.preprocess.sources.unit import Source
from codetune.preprocess.sources.walking import path_filter
from codetune.shards import manifest
from codetune.shards.remote import is_web_url, shown

_VERSIONS = ("size", "ETag", "etag", "blob_id", "md5Hash", "mtime")


def open_url(url: str, split: str, settings: PreprocessSettings) -> Source:
    try:
        listed = _list(url)
    except ImportError as error:
        raise CodetuneError(f"{shown(url)} needs another package: {error}.") from error
    except Exception as error:  # Each client has errors of its own, and their text may hold a token.
        cause = type(error.__cause__ or error).__name__
        raise CodetuneError(
            f"{shown(url)} could not be fetched ({cause}). Check it and the network."
        ) from error
    wanted = path_filter(settings)
    listed = [(file, info) for file, info in listed if format_of(file.name) and wanted(file.name)]
    if not listed:
        raise CodetuneError(
            f"{shown(url)} names no parquet, Arrow, JSON or CSV file. Check it, or download it."
        )
    files = [file.with_encoding(settings.encoding) for file, _ in listed]
    versions = [f"{file.name} {[info.get(name) for name in _VERSIONS]}" for file, info in listed]
    description = manifest.Source.model_validate(
        {
            "name": shown(url),
            "split": split,
            "revision": manifest.hash_lines(versions),
            "encodings": records.encodings(files),
        }
    )
    return Source(description, sum(file.size for file in files), partial(records.chunks, files, settings))


def _list(url: str) -> list[tuple[DataFile, dict[str, Any]]]:
    filesystem, path = fsspec.core.url_to_fs(url)
    if is_web_url(url):
        info = filesystem.info(path)
        return [(DataFile(url, unquote(posixpath.basename(urlsplit(url).path)), info["size"] or 0), info)]
    found = filesystem.glob(path, detail=True) if glob.has_magic(path) else filesystem.find(path, detail=True)
    files = {name: info for name, info in sorted(found.items()) if info["type"] == "file"}
    root = posixpath.commonpath([posixpath.dirname(name) for name in files] or [""])
    return [
        (
            DataFile(filesystem.unstrip_protocol(name), posixpath.relpath(name, root or "."), info["size"]),
            info,
        )
        for name, info in files.items()
    ]
