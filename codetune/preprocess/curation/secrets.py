"""Redacts the secrets in documents and in the names of their origins."""

import pyarrow as pa
import pyarrow.compute as pc

from codetune.encode.chat.messages import Conversation
from codetune.redaction import MAY_HOLD_SECRET, REDACTED, redact, secrets_in
from codetune.sources.document import Document


def handle(documents: list[Document], mode: str) -> list[Document]:
    """Redact or drop the documents that have a secret, and return those that stay."""
    for document in _suspects(documents, [document.text for document in documents]):
        document.change(_redacted(document), "secret_redacted")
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


def _suspects(documents: list[Document], texts: list[str]) -> list[Document]:
    """Return the documents that may hold a secret. One pass of RE2 spares nearly all of them Python's slower `re`."""
    found = pc.match_substring_regex(pa.array(texts, pa.large_string()), MAY_HOLD_SECRET)
    return [documents[index] for index in pc.indices_nonzero(found).to_pylist()]
