"""Sources on this machine: a file, a glob or a folder."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import read_json, sha256_of
from codetune.progress import OnProgress, Progress
from codetune.shards import manifest
from codetune.sources import formats
from codetune.sources.authorship.judging import judged
from codetune.sources.authorship.reasons import DATA
from codetune.sources.checkouts import checkout_of, origin_of, remote_of
from codetune.sources.datafile import DataFile
from codetune.sources.formats import code_files
from codetune.sources.formats.notebooks import is_notebook
from codetune.sources.globs import matching_files, split_glob
from codetune.sources.languages import (
    PROGRAMMING_LANGUAGES,
    code_languages,
    known_languages,
    language_of_path,
)
from codetune.sources.patterns import path_filter
from codetune.sources.settings import SourceSettings
from codetune.sources.splits import choose_split, files_of_split, holds_records
from codetune.sources.streams import stamp_of
from codetune.sources.unit import Source
from codetune.sources.walking import LocalFile, named_file, printable, walk, written_by_codetune

log = logging.getLogger(__name__)

_BYTES_FOR_RECORDS = 256  # The start of a file in which _RECORDS is looked for.
_DISCOUNT_OF_TABLES = 10
_CODE_FILES_PER_BATCH = 512
_CHECKSUM_THREADS = 8
_RECORDS = re.compile(rb'(?:\xef\xbb\xbf)?(?:\s*(?:\[\s*)?\{\s*"\w+":|\w+(?:\t\w+)+\r?\n)')


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists() or (glob.has_magic(name) and "://" not in name)


def open_local(
    name: str, split: str, settings: SourceSettings, on_checksums: OnProgress | None, out: Path | None
) -> Source:
    """Open a file, a glob or a folder, as records or as code, for use as `split` ("train" or "validation").

    Checksums are taken only if there is an `on_checksums` to report to. `out` is the output folder, which is skipped.
    """
    path = Path(name).expanduser()
    if kind := written_by_codetune(path):
        flag = "--shards" if kind == "a shard folder" else "--model"
        raise CodetuneError(f"{name} is already {kind}, not a source. Pass it to `codetune train {flag}`.")
    listed = _list(path, split, settings, out.resolve() if out else None)
    if not listed:
        raise CodetuneError(f"{name} has no files to read. Check the path, and any .gitignore.")
    wanted = path_filter(settings)
    files = [file for file in listed if wanted(file.name)]
    if not files:
        raise CodetuneError(
            f"--include and --exclude leave no files of {name}. They choose among files; for records, use --language."
        )
    is_checkout = (path / ".git").exists() and not settings.data_dir
    if data := _data_files(files, name, is_checkout):
        return _source_of_records(name, split, data, settings, on_checksums)
    return _source_of_code(path, split, files, settings, on_checksums)


def _source_of_code(
    path: Path, split: str, files: list[LocalFile], settings: SourceSettings, on_checksums: OnProgress | None
) -> Source:
    """Return a source in which each file is one document."""
    content_hash = _hash_of_code(files, settings, on_checksums) if on_checksums else None
    origin = origin_of(path) if path.is_dir() else {}
    fields = {"name": _name_of(path), "split": split, "content_hash": content_hash, **origin}
    return Source(
        description=manifest.SourceInfo.model_validate(fields),
        size=sum(file.size for file in files if code_files.is_read(file, settings)),
        chunks=partial(code_files.chunks, files, settings),
        has_splits=False,
        has_text=True,
        holds_records=False,
        is_folder=path.is_dir(),
        code_files=tuple(file.name for file in files),
    )


def _source_of_records(
    name: str, split: str, files: list[LocalFile], settings: SourceSettings, on_checksums: OnProgress | None
) -> Source:
    """Return a source of the records in these files. If they are named for splits, only one split is read."""
    path = Path(name).expanduser()
    data = [DataFile(file.path, file.name, file.size, version=file.stamp) for file in files]
    # Of a dataset that `save_to_disk` wrote with splits, `files` holds only the chosen split already.
    has_splits = _is_saved_with_splits(path / (settings.data_dir or ""))
    if not has_splits and (of_split := files_of_split(name, data, role=split, asked=settings.split)):
        data = of_split
        has_splits = True
    decoded = [file.with_encoding(settings.encoding) for file in data]
    names = {file.name for file in data}
    read = [file for file in files if file.name in names]
    content_hash = _hash_of_records(read, on_checksums) if on_checksums else None
    fields = {"name": _name_of(path), "split": split, "content_hash": content_hash}
    return Source(
        description=manifest.SourceInfo.model_validate(fields | {"encodings": formats.encodings(decoded)}),
        size=sum(file.size for file in read),
        chunks=partial(formats.chunks, decoded, settings),
        has_splits=has_splits,
        has_text=formats.has_text(decoded),
        is_folder=path.is_dir(),
    )


def _name_of(path: Path) -> str:
    return printable(Path(os.path.abspath(path)).name)  # noqa: PTH100 - a link keeps its own name.


def _data_files(files: list[LocalFile], name: str, is_checkout: bool) -> list[LocalFile]:
    """Return the files of records, or none if the source is read as code. Refuse a source that could be either."""
    data = [file for file in files if holds_records(file.name)]
    languages = code_languages() if is_checkout else PROGRAMMING_LANGUAGES
    code = [file for file in files if language_of_path(file.name) in languages or is_notebook(file.name)]
    if not code:
        if not data:
            _refuse_misnamed_records(max(files, key=lambda file: file.size))
        return data
    if outweighs_code({file.name: file.size for file in data}, sum(file.size for file in code)):
        largest = max(data, key=lambda file: file.size).name
        if is_checkout:
            log.info("%s is read as code. For its data, pass --include '*%s'.", name, Path(largest).suffix)
            return []
        raise CodetuneError(
            f"{name} holds both data ({largest}) and source files ({code[0].name}). Choose with "
            f"--include '*{Path(largest).suffix}' or --include '*{Path(code[0].name).suffix}'."
        )
    return []


def outweighs_code(data: dict[str, int], code_bytes: int) -> bool:
    """Tell whether files of records, whose sizes `data` gives by name, outweigh the code beside them.

    JSON, CSV and TSV files count for less, since lock files and tables are common beside code.
    """
    weights = (
        size / (_DISCOUNT_OF_TABLES if name.lower().endswith((".json", ".csv", ".tsv")) else 1)
        for name, size in data.items()
    )
    return sum(weights) > code_bytes


def _refuse_misnamed_records(file: LocalFile) -> None:
    """Refuse records under a name such as pairs.txt or pairs.jsonl.bak, where they would become one document."""
    language = language_of_path(file.name)
    is_text_or_unknown = language == "text" or language not in known_languages()
    if is_text_or_unknown and os.access(file.path, os.R_OK):
        with Path(file.path).open("rb") as stream:
            if _RECORDS.match(stream.read(_BYTES_FOR_RECORDS)):
                raise CodetuneError(
                    f"{file.name} seems to hold records, but its name does not say so. End it with .jsonl or .tsv."
                )


def _is_saved_with_splits(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file()


def _saved_dataset(folder: Path, root: Path, role: str, asked: str) -> list[LocalFile]:
    """Return the files that `save_to_disk` wrote to `folder`, in its order, with names relative to `root`.

    Of several splits, one is chosen by `role` ("train" or "validation") and `asked`, the value of --split.
    """
    if _is_saved_with_splits(folder):
        splits = read_json(folder / "dataset_dict.json")["splits"]
        split = choose_split(str(folder), splits, role, asked)
        chosen = [name for name in splits if split in (name, "all")]
        return [file for name in chosen for file in _saved_dataset(folder / name, root, role, asked)]
    paths = [
        folder / Path(entry["filename"]).name for entry in read_json(folder / "state.json")["_data_files"]
    ]
    return [
        LocalFile(str(path.absolute()), path.relative_to(root).as_posix(), stamp_of(path.stat()))
        for path in paths
    ]


def _list(path: Path, role: str, settings: SourceSettings, out: Path | None) -> list[LocalFile]:
    """Return the files of a folder, a file or a glob. A walk skips `out`. `role` picks a saved dataset's split."""
    if path.is_dir():
        folder = path / (settings.data_dir or "")
        if not folder.is_dir():
            raise CodetuneError(f"{path} has no folder {settings.data_dir}. Check --data-dir.")
        if folder.resolve() == out:
            raise CodetuneError(
                f"--out is the source folder, {path}. Choose another, such as {path / 'shards'}."
            )
        if _is_saved_with_splits(folder) or all(
            (folder / marker).exists() for marker in ("state.json", "dataset_info.json")
        ):
            return _saved_dataset(folder, folder, role, settings.split)
        return _judged(list(walk(folder, out)), folder, settings)
    if path.is_file():
        return _with_origins([named_file(path, printable(path.name))])
    if path.exists():
        raise CodetuneError(
            f"{path} is a pipe or a device, and a source is read more than once. Save it to a file."
        )
    root, pattern = split_glob(path)
    return _judged(matching_files(root, pattern, out), root, settings, pattern)


def _judged(
    files: list[LocalFile], root: Path, settings: SourceSettings, pattern: str = ""
) -> list[LocalFile]:
    """Return a folder's files with what is known of who wrote them."""
    return _with_origins(judged(files, root, settings, pattern))


def _with_origins(files: list[LocalFile]) -> list[LocalFile]:
    """Set each file's `origin` to the `owner/name` that its checkout was cloned from, by which authors opt out."""
    origins: dict[str | None, str | None] = {}
    for file in files:
        if file.repo not in origins:
            checkout = checkout_of(Path(file.path).parent)
            origins[file.repo] = remote_of(checkout) if checkout else None
    return [file._replace(origin=origins[file.repo]) for file in files]


def _hash_of_records(files: list[LocalFile], on_progress: OnProgress) -> str:
    return _hash(
        files,
        lambda file: sha256_of(Path(file.path)),
        on_progress,
        batch_size=1,
        thread_count=_CHECKSUM_THREADS,
    )


def _hash_of_code(files: list[LocalFile], settings: SourceSettings, on_progress: OnProgress) -> str:
    """Hash the files' contents and also why each is left out or kept, since an edit of another file can change that."""

    def fingerprint(file: LocalFile) -> str:
        if file.left_out not in (None, DATA):
            return str(file.left_out)
        is_read = file.size <= code_files.largest_file(file, settings)
        content = sha256_of(Path(file.path)) if is_read else str(file.size)
        return ",".join([content, *sorted(file.waived)])

    # Source files are small, so several threads would only fight over the interpreter.
    return _hash(files, fingerprint, on_progress, _CODE_FILES_PER_BATCH, thread_count=1)


def _hash(
    files: list[LocalFile],
    fingerprint: Callable[[LocalFile], str],
    on_progress: OnProgress,
    batch_size: int,
    thread_count: int,
) -> str:
    """Return one hash of every file's fingerprint and name, so that an edit shows even if size and time stay."""

    def describe(batch: list[LocalFile]) -> list[str]:
        try:
            return [f"{fingerprint(file)} {file.name}" for file in batch]
        except OSError as error:
            raise CodetuneError(
                f"{error.filename} cannot be read ({error.strerror}). Skip it with --exclude."
            ) from error

    def lines() -> Iterator[str]:
        done = 0
        total = sum(file.size for file in files)
        batches = [files[start : start + batch_size] for start in range(0, len(files), batch_size)]
        threads = ThreadPoolExecutor(thread_count)
        try:
            for batch, described in zip(batches, threads.map(describe, batches), strict=True):
                yield from described
                done += sum(file.size for file in batch)
                on_progress(Progress("Checksums", done, total, "bytes"))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    return manifest.hash_lines(lines())
