"""Source files, each one document."""

import importlib.util
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.preprocess.document import Document
from codetune.preprocess.languages import PYTHON, language_of_path
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources.datafile import format_of
from codetune.preprocess.sources.unit import UNIT_BYTES, UNIT_DOCUMENTS, Chunk
from codetune.preprocess.sources.walking import LocalFile


def chunks(files: list[LocalFile], settings: PreprocessSettings) -> Iterator[Chunk]:
    start = size = 0
    for end, file in enumerate(files, 1):
        size += file.size
        if size >= UNIT_BYTES or end - start >= UNIT_DOCUMENTS or end == len(files):
            yield Chunk(partial(_read_all, files[start:end], settings), size)
            start, size = end, 0


def _read_all(files: list[LocalFile], settings: PreprocessSettings) -> list[Document]:
    return [_read(file, settings) for file in files]


def _read(file: LocalFile, settings: PreprocessSettings) -> Document:
    document = Document(file.name, repo=file.repo, path=file.name[file.name_in_repo :])
    if format_of(file.name):
        document.dropped = "data_file"
    elif file.size > settings.max_document_bytes:
        document.dropped = "too_large"
    elif file.repo and Path(file.path).is_symlink():  # In a checkout it may point anywhere, at a key for one.
        document.dropped = "link"
    else:
        try:
            _decode(Path(file.path).read_bytes(), document)
        except OSError as error:
            raise CodetuneError(
                f"{file.path} cannot be read ({error.strerror}). Skip it with --exclude."
            ) from error
    return document


def _decode(data: bytes, document: Document) -> None:
    if b"\0" in data:
        document.dropped = "binary"
        return
    try:
        if language_of_path(document.location) == PYTHON:
            document.text = importlib.util.decode_source(data)
        else:
            document.text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except (SyntaxError, UnicodeError, LookupError):
        document.dropped = "undecodable"
    if b"\r" in data:
        document.changes.append("line_endings")
