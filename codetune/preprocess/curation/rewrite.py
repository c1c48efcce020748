"""The last step of curation: Python becomes SPy."""

from codetune.preprocess.recipe import Curation
from codetune.sources.document import Document
from codetune.sources.languages import PYTHON
from codetune.spy import decode_leniently, encode
from codetune.spy.equivalence import same_program
from codetune.spy.syntax import MAX_CHARACTERS, SourceError, is_python


def rewrite(document: Document, settings: Curation) -> str | None:
    """Turn Python into SPy, or only check its syntax, and return the reason to drop the document, if any."""
    if document.gap:  # A ready-made FIM example, whose parts do not parse alone.
        return None
    if document.language != PYTHON:
        # An earlier step labels unknown code as Python if it parses, so no language means a syntax error.
        return "syntax_error" if settings.require_syntax and document.language is None else None
    if len(document.text) > MAX_CHARACTERS and (settings.spy or settings.require_syntax):
        return "too_large"
    if not settings.spy:
        return "syntax_error" if settings.require_syntax and not is_python(document.text) else None
    try:
        spy = encode(document.text)
    except SourceError:
        # Only --no-require-syntax keeps it, as plain Python. The default, None, drops it.
        return None if settings.require_syntax is False else "syntax_error"
    if settings.spy_check and (reason := _round_trip_fault(document.text, spy)):
        return reason
    document.change(spy, "spy")
    return None if spy else "empty"


def _round_trip_fault(python: str, spy: str) -> str | None:
    """Return the reason to drop a document whose SPy does not decode to the same program, or cannot be checked."""
    decoded = decode_leniently(spy)
    is_same = decoded.is_complete and same_program(python, decoded.python)
    if is_same is None:
        return "spy_unchecked"
    return None if is_same else "spy_mismatch"
