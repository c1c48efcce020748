"""Source files, each one document."""

import codecs
import contextlib
import io
import json
import posixpath
import re
import tokenize
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.sources.datafile import format_of, is_lfs_pointer
from codetune.sources.document import Document
from codetune.sources.formats import notebooks
from codetune.sources.languages import (
    DATA_AND_TRANSLATIONS,
    PROGRAMMING_LANGUAGES,
    PYTHON,
    among,
    language_of_path,
)
from codetune.sources.settings import SourceSettings
from codetune.sources.streams import UnchangingFile
from codetune.sources.unit import UNIT_BYTES, UNIT_DOCUMENTS, Chunk, Layout
from codetune.sources.walking import LocalFile

_LONGEST_NOTES = 20_000  # Characters. Beside code, a longer .txt is a list or a fixture.
_LOCK_FILE = re.compile(
    r"go\.(?:work\.)?sum|.*\.lock|.*[.-]lock\.(?:json|ya?ml|hcl)|.*\.lockfile|Package\.resolved"
)


def chunks(files: list[LocalFile], settings: SourceSettings) -> Iterator[Chunk]:
    has_code = any(language_of_path(file.name) in PROGRAMMING_LANGUAGES for file in files)
    start = 0
    size = 0
    for end, file in enumerate(files, 1):
        size += file.size
        if size >= UNIT_BYTES or end - start >= UNIT_DOCUMENTS or end == len(files):
            yield Chunk(partial(_read_all, files[start:end], settings, has_code), size, Layout("code"))
            start = end
            size = 0


def largest_file(file: LocalFile, settings: SourceSettings) -> int:
    return notebooks.LARGEST if notebooks.is_notebook(file.name) else settings.max_document_bytes


def _read_all(files: list[LocalFile], settings: SourceSettings, has_code: bool) -> list[Document]:
    documents = [read_file(file, settings) for file in files]
    for file, document in zip(files, documents, strict=True):
        is_asked_for = file.is_named or settings.include or among(settings.languages, "text", None)
        if has_code and not is_asked_for and _holds_data(document):
            document.text = ""
            document.dropped = "data_file"
    return documents


def _holds_data(document: Document) -> bool:
    """Tell whether a file is data under a name that does not say so: a long .txt, or one of Qt's translations."""
    if document.location.lower().endswith(".txt"):
        return len(document.text) > _LONGEST_NOTES and not document.location.endswith("CMakeLists.txt")
    return document.location.endswith(".ts") and document.text.startswith(("<?xml", "<!DOCTYPE TS"))


def read_file(file: LocalFile, settings: SourceSettings) -> Document:
    """Return a file as a document, which has the reason if it is dropped unread."""
    inner = file.name[file.name_in_repo :]
    document = Document(file.name, repo=file.repo, path=file.above + inner)
    document.path_in_source = file.name if file.is_named else inner
    if _LOCK_FILE.fullmatch(posixpath.basename(file.name)):
        document.dropped = "lock_file"
    elif _is_data_not_asked_for(file, settings):
        document.dropped = "data_file"
    elif file.size > largest_file(file, settings):
        document.dropped = "too_large"
    elif not file.is_named and Path(file.path).is_symlink():  # It may point anywhere, even at a key.
        document.dropped = "link"
    else:
        try:
            with UnchangingFile(file.path, file.stamp) as stream:
                _decode(stream.read(), document, settings.encoding)
        except OSError as error:
            raise CodetuneError(
                f"{file.path} cannot be read ({error.strerror}). Skip it with --exclude."
            ) from error
        if notebooks.is_notebook(file.name) and not document.dropped:
            notebooks.read_notebook(document)
    return document


def _is_data_not_asked_for(file: LocalFile, settings: SourceSettings) -> bool:
    if among(settings.languages, None, file.name):
        return False
    if format_of(file.name):
        return True
    is_asked_for = file.is_named or bool(settings.include)
    return language_of_path(file.name) in DATA_AND_TRANSLATIONS and not is_asked_for


def _decode(data: bytes, document: Document, chosen: str | None) -> None:
    """Read a source file as Python does: by its coding line, and with any kind of line ending as a newline."""
    if is_lfs_pointer(data):
        document.dropped = "lfs_pointer"
        return
    # --encoding comes last, since most files of a checkout that needs it are Unicode all the same.
    for name in filter(None, [_declared(data, document) or json.detect_encoding(data), chosen]):
        with contextlib.suppress(UnicodeError, LookupError):
            encoding = codecs.lookup(name).name.removesuffix("-sig")
            text = data.decode(encoding).removeprefix("\ufeff")
            text.encode()
            break
    else:
        document.dropped = "binary" if b"\0" in data else "undecodable"
        return
    has_bom = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if "\0" in text or (b"\0" in data and not has_bom and "16" not in str(chosen)):
        document.dropped = "binary"
        return
    document.text = text
    if encoding != "utf-8" and not data.isascii():
        document.changes.append(f"read_as_{encoding}")
    if "\r" in text:
        document.change(text.replace("\r\n", "\n").replace("\r", "\n"), "line_endings")


def _declared(data: bytes, document: Document) -> str | None:
    """Return the encoding that a Python file's coding line names, if it has one."""
    if b"coding" in data[:500] and language_of_path(document.location) == PYTHON:
        with contextlib.suppress(SyntaxError):
            lines = io.BytesIO(data[:500].replace(b"\r", b"\n").replace(b"\n\n", b"\n"))
            return tokenize.detect_encoding(lines.readline)[0].replace("utf-8-sig", "utf-8")
    return None
