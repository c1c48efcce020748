"""Redacts the secrets in documents and in the names of their origins."""

import pyarrow as pa
import pyarrow.compute as pc

from codetune.encode.chat.messages import Conversation
from codetune.redaction import (
    MAY_HOLD_SECRET,
    MAY_HOLD_SHAPED_SECRET,
    REDACTED,
    redact,
    redact_named,
    secrets_in,
)
from codetune.sources.document import Document


def handle(documents: list[Document], mode: str) -> list[Document]:
    """Redact or drop the documents that have a secret, and return those that stay."""
    suspects = _suspects(documents, [document.text for document in documents])
    shaped = _suspects(suspects, [document.text for document in suspects], MAY_HOLD_SHAPED_SECRET)
    shaped_ids = set(map(id, shaped))
    for document in suspects:
        needs_all_patterns = id(document) in shaped_ids or document.conversation
        document.change(
            _redacted(document) if needs_all_patterns else redact_named(document.text), "secret_redacted"
        )
        if mode == "drop" and "secret_redacted" in document.changes:
            document.dropped = "secret"
    return [document for document in documents if not document.dropped]


def redact_origins(documents: list[Document]) -> None:
    """Redact the names that the ledger keeps, since a repository may be named by a URL with a token in it."""
    for document in _suspects(
        documents, [f"{named.repo} {named.path} {named.location}" for named in documents]
    ):
        document.repo = document.repo and redact(document.repo)
        document.path = document.path and redact(document.path)
        document.location = redact(document.location)


def _redacted(document: Document) -> str | Conversation:
    """Return a document's content without secrets. In a tool call, a secret and its name are separate strings."""
    if document.conversation is None:
        return redact(document.text)
    secrets = secrets_in(document.text)
    return document.conversation.edited(lambda text: REDACTED if text in secrets else redact(text))


def _suspects(documents: list[Document], texts: list[str], pattern: str = MAY_HOLD_SECRET) -> list[Document]:
    """Return the documents that may hold a secret. One pass of RE2 spares nearly all of them Python's slower `re`."""
    if not documents:  # Compiling the pattern takes milliseconds.
        return []
    found = pc.match_substring_regex(pa.array(texts, pa.large_string()), pattern)
    return [documents[index] for index in pc.indices_nonzero(found).to_pylist()]
