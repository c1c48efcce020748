"""Sources on this machine: a file, a glob or a folder."""

import glob
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import sha256_of
from codetune.preprocess.languages import PROGRAMMING_LANGUAGES, language_of_path
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources import code_files, records
from codetune.preprocess.sources.datafile import DataFile, format_of
from codetune.preprocess.sources.unit import Chunk, Source
from codetune.preprocess.sources.walking import LocalFile, path_filter, printable, walk
from codetune.progress import OnProgress, Progress
from codetune.shards import manifest


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists() or (glob.has_magic(name) and "://" not in name)


def open_local(name: str, split: str, settings: PreprocessSettings, on_progress: OnProgress) -> Source:
    path = Path(name).expanduser()
    files = _list(path, settings)
    if settings.include or settings.exclude:
        wanted = path_filter(settings)
        files = [file for file in files if wanted(file.name)]
    data = [file for file in files if format_of(file.name)]
    code = [file for file in files if language_of_path(file.name) in PROGRAMMING_LANGUAGES]
    holds_records = bool(data) and not code
    if holds_records:
        files = data
    elif sum(file.size for file in data) > sum(file.size for file in code):
        raise CodetuneError(
            f"{name} holds both data ({data[0].name}) and source files ({code[0].name}). "
            f"Choose with --include, such as --include '*{Path(data[0].name).suffix}'."
        )
    if not files:
        raise CodetuneError(
            f"{name} has no files to read. Check the path, --include, --exclude and .gitignore."
        )

    def chunks() -> Iterator[Chunk]:
        if holds_records:
            return records.chunks([DataFile(file.path, file.name, file.size) for file in files], settings)
        return code_files.chunks(files, settings)

    largest = None if holds_records else settings.max_document_bytes
    description = manifest.Source.model_validate(
        {
            "name": printable(Path(os.path.abspath(path)).name),  # noqa: PTH100 - a link keeps its own name.
            "split": split,
            "content_hash": _content_hash(files, largest, on_progress),
        }
    )
    return Source(description, sum(file.size for file in files), chunks, holds_records)


def _list(path: Path, settings: PreprocessSettings) -> list[LocalFile]:
    if path.is_dir():
        folder = path / (settings.data_dir or "")
        if not folder.is_dir():
            raise CodetuneError(f"{path} has no folder {settings.data_dir}. Check --data-dir.")
        if folder.resolve() == settings.out.resolve():
            raise CodetuneError(
                f"--out is the source folder, {path}. Choose another, such as {path / 'shards'}."
            )
        return list(walk(folder, settings.out))
    if path.is_file():
        return [LocalFile(str(path.absolute()), printable(path.name), path.stat().st_size)]
    if path.exists():
        raise CodetuneError(
            f"{path} is a pipe or a device, and a source is read more than once. Save it to a file."
        )
    root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    files: dict[str, LocalFile] = {}
    for match in sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207 - skips hidden files.
        name = printable(match.relative_to(root).as_posix())
        if match.is_file():
            files.setdefault(name, LocalFile(str(match.absolute()), name, match.stat().st_size))
        elif match.is_dir() and "**" not in path.parts:
            for file in walk(match, settings.out):
                inner = f"{name}/{file.name}"
                files[inner] = file._replace(name=inner, name_in_repo=file.name_in_repo + len(name) + 1)
    return list(files.values())


def _content_hash(files: list[LocalFile], largest: int | None, on_progress: OnProgress) -> str:
    """Reads every byte that can matter, so that an edit is noticed even if size and time stay the same."""

    def describe(batch: list[LocalFile]) -> list[str]:
        try:
            return [
                f"{file.size if largest and file.size > largest else sha256_of(Path(file.path))} {file.name}"
                for file in batch
            ]
        except OSError as error:
            raise CodetuneError(
                f"{error.filename} cannot be read ({error.strerror}). Skip it with --exclude."
            ) from error

    def lines() -> Iterator[str]:
        step, done, total = 512 if largest else 1, 0, sum(file.size for file in files)
        batches = [files[start : start + step] for start in range(0, len(files), step)]
        threads = ThreadPoolExecutor(1 if largest else 8)  # Small files would fight over the interpreter.
        try:
            for batch, described in zip(batches, threads.map(describe, batches), strict=True):
                yield from described
                done += sum(file.size for file in batch)
                on_progress(Progress("Checksums", done, total, "bytes"))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    return manifest.hash_lines(lines())
