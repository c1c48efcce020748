"""A file, folder or glob behind a URL: https://, s3://, hf:// or whatever else fsspec reaches."""

import glob
import posixpath
import re
from functools import partial
from urllib.parse import unquote, urlsplit

from codetune.errors import CodetuneError
from codetune.network import explained, filesystem_of, is_web_url, redact_url, version_of
from codetune.progress import OnProgress
from codetune.shards import manifest
from codetune.sources import formats
from codetune.sources.datafile import DataFile
from codetune.sources.formats.notebooks import is_notebook
from codetune.sources.languages import PROGRAMMING_LANGUAGES, language_of_path
from codetune.sources.local import outweighs_code
from codetune.sources.patterns import path_filter
from codetune.sources.remote_code import open_remote_code
from codetune.sources.settings import SourceSettings
from codetune.sources.splits import files_of_split, holds_records
from codetune.sources.unit import Source

_HUB_DATASET = "hf://datasets/"
_HIDDEN = re.compile(r"(?:^|/)\.")


def open_url(url: str, split: str, settings: SourceSettings, on_checksums: OnProgress | None) -> Source:
    """Open a URL as a folder of code if it is one, and otherwise as files of records.

    `split` is what the source is used for. Which of its own splits is read follows from that and from --split.
    """
    try:
        listed, commit = _list(url)
    except CodetuneError:
        raise
    except Exception as error:  # Each client has errors of its own.
        raise explained(redact_url(url), error) from error
    wanted = path_filter(settings)
    is_checkout = any(file.name.startswith(".git/") for file in listed)
    selected = [file for file in listed if wanted(file.name) and not _HIDDEN.search(file.name)]
    if _is_folder_of_code(url, selected, is_checkout):
        return open_remote_code(url, split, settings, on_checksums)
    record_files = [file for file in selected if holds_records(file.name)]
    if not record_files:
        raise CodetuneError(
            f"{redact_url(url)} names no folder of code and no parquet, Arrow, JSON or CSV file. Check it."
        )
    of_split = files_of_split(redact_url(url), record_files, role=split, asked=settings.split)
    has_splits = of_split is not None
    to_read = record_files if of_split is None else of_split
    files = [file.with_encoding(settings.encoding) for file in to_read]
    # Only the Hub has commits. Elsewhere, the files' own versions tell one state of the source from another.
    revision = commit or manifest.hash_lines(f"{file.name} {file.version}" for file in files)
    description = manifest.SourceInfo.model_validate(
        {
            "name": redact_url(url),
            "split": split,
            "revision": revision,
            "encodings": formats.encodings(files),
        }
    )
    size = sum(file.size for file in files)
    chunks = partial(formats.chunks, files, settings)
    return Source(description, size, chunks, has_splits=has_splits, has_text=formats.has_text(files))


def _is_folder_of_code(url: str, files: list[DataFile], is_checkout: bool) -> bool:
    """Tell whether a URL is a bucket's folder of source files. Refuse one that is mostly data and no checkout."""
    if is_web_url(url) or url.startswith(_HUB_DATASET) or glob.has_magic(url):
        return False
    code = [
        file
        for file in files
        if language_of_path(file.name) in PROGRAMMING_LANGUAGES or is_notebook(file.name)
    ]
    data = {file.name: file.size for file in files if holds_records(file.name)}
    is_one_file = len(files) == 1 and url.endswith(files[0].name)
    if not code or is_one_file:
        return False
    if outweighs_code(data, sum(file.size for file in code)) and not is_checkout:
        largest = max(data, key=data.__getitem__)
        raise CodetuneError(
            f"{redact_url(url)} holds both data ({largest}) and source files ({code[0].name}). Choose with "
            f"--include '*{posixpath.splitext(largest)[1]}' or --include '*{posixpath.splitext(code[0].name)[1]}'."
        )
    return True


def _list(url: str) -> tuple[list[DataFile], str | None]:
    """Return a URL's files, named from their common folder, and for a dataset on the Hub the commit they are at."""
    filesystem, path = filesystem_of(url)
    filesystem.invalidate_cache()
    if is_web_url(url):
        info = filesystem.info(path)
        name = unquote(posixpath.basename(urlsplit(url).path))
        size = info["size"] or 0  # A web server need not tell the size.
        return [DataFile(url, name, size, version=version_of(info))], None
    commit = None
    if url.startswith(_HUB_DATASET):
        from huggingface_hub import HfApi

        resolved = filesystem.resolve_path(path)
        commit = HfApi().dataset_info(resolved.repo_id, revision=resolved.revision, expand=["sha"]).sha
        path = f"datasets/{resolved.repo_id}@{commit}/{resolved.path_in_repo}"
    found = filesystem.glob(path, detail=True) if glob.has_magic(path) else filesystem.find(path, detail=True)
    infos = {name: info for name, info in sorted(found.items()) if info["type"] == "file"}
    root = posixpath.commonpath([posixpath.dirname(name) for name in infos] or [""])
    files = [
        DataFile(
            filesystem.unstrip_protocol(name),
            posixpath.relpath(name, root or "."),
            info["size"],
            version=() if commit else version_of(info),
        )
        for name, info in infos.items()
    ]
    return files, commit
