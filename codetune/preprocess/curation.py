"""What happens to one document's text before it is tokenized."""

import re

from codetune.preprocess.document import Document
from codetune.preprocess.filters import low_quality
from codetune.preprocess.languages import PYTHON, canonical, language_of_path
from codetune.preprocess.settings import PreprocessSettings
from codetune.spy import decode_leniently, encode
from codetune.spy.judging import same_program
from codetune.spy.syntax import SourceError, is_python

_METADATA_LINE = re.compile(r"<(?:reponame|filename|gh_stars)>[^\n]*\n?")


def clean(document: Document) -> None:
    """Removes the line of metadata with which starcoderdata opens half of its files."""
    if found := _METADATA_LINE.match(document.text):
        document.change(document.text[found.end() :], "metadata_line_removed")


def screen(document: Document, size: int, settings: PreprocessSettings) -> str | None:
    """Names the document's language, and returns the reason to drop it, if there is one."""
    wanted = canonical(settings.language) if settings.language else None
    named = canonical(document.language or "") or language_of_path(document.path or "")
    document.language = named or wanted
    if size > settings.max_document_bytes:
        return "too_large"
    if not document.text or document.text.isspace():
        return "empty"
    if wanted and document.language != wanted:
        return "other_language"
    if settings.filters == "default" and (reason := low_quality(document.text, settings)):
        return reason
    if document.language is None and is_python(document.text):
        document.language = PYTHON
    return None


def rewrite(document: Document, settings: PreprocessSettings) -> str | None:
    """Turns Python into SPy, or only checks it. Returns the reason to drop it, if there is one."""
    if document.language != PYTHON:
        return None
    if not settings.spy:
        return "syntax_error" if settings.require_syntax and not is_python(document.text) else None
    try:
        spy = encode(document.text)
    except SourceError:
        return "syntax_error" if settings.require_syntax else None
    if settings.spy_check and (reason := _round_trip_fault(document.text, spy)):
        return reason
    document.change(spy, "spy")
    return None if spy else "empty"


def _round_trip_fault(python: str, spy: str) -> str | None:
    decoded = decode_leniently(spy)
    is_same = decoded.is_complete and same_program(python, decoded.python)
    return {True: None, False: "spy_mismatch", None: "spy_unchecked"}[is_same]
