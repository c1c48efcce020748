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
from codetune.sources.authorship.reasons import DATA, GENERATED
from codetune.sources.authorship.texts import reasons_in_text
from codetune.sources.datafile import format_of, is_lfs_pointer
from codetune.sources.document import Document
from codetune.sources.formats import notebooks
from codetune.sources.languages import PYTHON, among, language_of_path
from codetune.sources.settings import SourceSettings
from codetune.sources.streams import UnchangingFile
from codetune.sources.unit import UNIT_BYTES, UNIT_DOCUMENTS, Chunk, Layout
from codetune.sources.walking import LocalFile

_BYTES_FOR_CODING_LINE = 500
_LOCK_FILE = re.compile(
    r"go\.(?:work\.)?sum|.*\.lock|.*[.-]lock\.(?:json|ya?ml|hcl)|.*\.lockfile|Package\.resolved"
)


def chunks(files: list[LocalFile], settings: SourceSettings) -> Iterator[Chunk]:
    """Group files into chunks. Files that are dropped unread do not fill one, so the first chunk is a fair sample."""
    start = 0
    count = 0
    size = 0
    for end, file in enumerate(files, 1):
        if is_read(file, settings):
            count += 1
            size += file.size
        if size >= UNIT_BYTES or count >= UNIT_DOCUMENTS or end == len(files):
            yield Chunk(partial(_read_all, files[start:end], settings), size, Layout("code"))
            start = end
            count = 0
            size = 0


def largest_file(file: LocalFile, settings: SourceSettings) -> int:
    return notebooks.LARGEST if notebooks.is_notebook(file.name) else settings.max_document_bytes


def is_read(file: LocalFile, settings: SourceSettings) -> bool:
    return _why_unread(file, settings) is None


def _read_all(files: list[LocalFile], settings: SourceSettings) -> list[Document]:
    return [read_file(file, settings) for file in files]


def read_file(file: LocalFile, settings: SourceSettings) -> Document:
    """Return a file as a document. If the file's name, size or text rules it out, `dropped` has the reason."""
    inner = file.name[file.name_in_repo :]
    # `above` has the folders between the checkout's root and the source.
    document = Document(file.name, repo=file.repo, path=file.above + inner)
    document.path_in_source = file.name if file.is_named else inner
    document.may_be_generated = GENERATED in file.waived
    if file.origin:  # The `owner/name` that it was cloned from.
        document.other_names = ((file.origin, document.path),)
    document.dropped = _why_unread(file, settings)
    if document.dropped:
        return document
    try:
        with UnchangingFile(file.path, file.stamp) as stream:
            _decode(stream.read(), document, settings.encoding)
    except OSError as error:
        raise CodetuneError(
            f"{file.path} cannot be read ({error.strerror}). Skip it with --exclude."
        ) from error
    if notebooks.is_notebook(file.name) and not document.dropped:
        notebooks.read_notebook(document)
    for reason in reasons_in_text(document.text, file.name, file.origin or file.repo or ""):
        if reason not in file.waived and not file.is_named:
            document.text = ""
            document.dropped = reason
            break
    return document


def _why_unread(file: LocalFile, settings: SourceSettings) -> str | None:
    """Return the reason to drop a file without opening it, if there is one."""
    if _LOCK_FILE.fullmatch(posixpath.basename(file.name)):
        return "lock_file"
    if file.left_out:
        return file.left_out
    if format_of(file.name) and not among(settings.languages, None, file.name):
        return DATA
    if file.size > largest_file(file, settings):
        return "too_large"
    if not file.is_named and Path(file.path).is_symlink():  # It may point anywhere, even at a key.
        return "link"
    return None


def _decode(data: bytes, document: Document, chosen: str | None) -> None:
    """Give a document the text in `data`, or the reason to drop it. `chosen` is the value of --encoding.

    As in Python, a coding line is followed, and any kind of line ending becomes a newline.
    """
    if is_lfs_pointer(data):
        document.dropped = "lfs_pointer"
        return
    # --encoding comes last, since most files of a checkout that needs it are Unicode all the same.
    decoded = _first_decoding(data, [_declared(data, document) or json.detect_encoding(data), chosen])
    if decoded is None:
        document.dropped = "binary" if b"\0" in data else "undecodable"
        return
    text, encoding = decoded
    has_wide_bom = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    is_named_wide = chosen is not None and codecs.lookup(chosen).name.startswith(("utf-16", "utf-32"))
    may_be_wide = has_wide_bom or is_named_wide  # Text in UTF-16 or UTF-32 is full of zero bytes.
    if "\0" in text or (b"\0" in data and not may_be_wide):
        document.dropped = "binary"
        return
    document.text = text
    if encoding != "utf-8" and not data.isascii():
        document.changes.append(f"read_as_{encoding}")
    if "\r" in text:
        document.change(text.replace("\r\n", "\n").replace("\r", "\n"), "line_endings")


def _first_decoding(data: bytes, encodings: list[str | None]) -> tuple[str, str] | None:
    """Return the text and the encoding's standard name, for the first of the encodings that fits, if any does."""
    for name in filter(None, encodings):
        with contextlib.suppress(UnicodeError, LookupError):
            encoding = codecs.lookup(name).name.removesuffix("-sig")
            text = data.decode(encoding).removeprefix("\ufeff")
            text.encode()  # Raises on a lone surrogate.
            return text, encoding
    return None


def _declared(data: bytes, document: Document) -> str | None:
    """Return the encoding that a Python file's coding line names, if it has one."""
    head = data[:_BYTES_FOR_CODING_LINE]
    if b"coding" in head and language_of_path(document.location) == PYTHON:
        with contextlib.suppress(SyntaxError):
            lines = io.BytesIO(head.replace(b"\r", b"\n").replace(b"\n\n", b"\n"))
            return tokenize.detect_encoding(lines.readline)[0].replace("utf-8-sig", "utf-8")
    return None
