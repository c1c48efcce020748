"""Redacts the secrets and e-mail addresses in documents, and the secrets in the names of their origins."""

import pyarrow as pa
import pyarrow.compute as pc

from codetune.encode.chat.messages import Conversation
from codetune.encode.gap_records import GapRecord
from codetune.redaction import redact, secrets_in
from codetune.redaction.emails import redact_emails
from codetune.redaction.named import redact_named
from codetune.redaction.shapes import MAY_HOLD_SHAPED_SECRET, REDACTED, redact_shaped
from codetune.sources.document import Document

_SETTINGS = frozenset(["yaml", "ini", "properties", "cfg", "conf", "env", "toml", "shell", "dockerfile"])


def handle(documents: list[Document], mode: str) -> list[Document]:
    """Redact or drop the documents that have a secret, and return those that stay. Addresses are always redacted."""
    may_hold_shaped = _may_hold_shaped(
        [document.text.replace("\x1e", "") if document.gap else document.text for document in documents]
    )
    for document, has_shaped in zip(documents, may_hold_shaped, strict=True):
        if document.conversation:
            _redact_conversation(document, document.conversation, has_shaped)
        elif document.gap:
            _redact_gap(document, document.gap, has_shaped)
        else:
            document.change(_without_secrets(document.text, document, has_shaped), "secret_redacted")
            document.change(redact_emails(document.text), "email_redacted")
        if mode == "drop" and "secret_redacted" in document.changes:
            document.dropped = "secret"
    return [document for document in documents if not document.dropped]


def redact_origins(documents: list[Document]) -> None:
    """Redact the names that the ledger keeps, since a repository may be named by a URL with a token in it."""
    names = [f"{named.repo} {named.path} {named.location}" for named in documents]
    for document, name, has_shaped in zip(documents, names, _may_hold_shaped(names), strict=True):
        if has_shaped or ("=" in name and redact_named(name) != name):
            document.repo = document.repo and redact(document.repo)
            document.path = document.path and redact(document.path)
            document.location = redact(document.location)


def _without_secrets(text: str, document: Document, has_shaped: bool) -> str:
    return redact_named(redact_shaped(text) if has_shaped else text, document.language in _SETTINGS)


def _redact_conversation(document: Document, conversation: Conversation, has_shaped: bool) -> None:
    """In a tool call, a secret and its name are separate strings, so it is first looked for in the whole."""
    if has_shaped or redact_named(document.text) != document.text:
        secrets = secrets_in(document.text)
        conversation = conversation.edited(lambda text: REDACTED if text in secrets else redact(text))
        document.change(conversation, "secret_redacted")
    if "@" in document.text:
        document.change(conversation.edited(redact_emails), "email_redacted")


def _redact_gap(document: Document, gap: GapRecord, has_shaped: bool) -> None:
    """A record is dropped if the gap cuts through a secret or parts it from its name, as no part shows it then."""
    whole = redact_emails(_without_secrets("".join(gap), document, has_shaped))
    gap = gap.edited(lambda text: _without_secrets(text, document, has_shaped))
    document.change(gap, "secret_redacted")
    gap = gap.edited(redact_emails)
    document.change(gap, "email_redacted")
    if "".join(gap) != whole:
        document.dropped = "secret"


def _may_hold_shaped(texts: list[str]) -> list[bool]:
    """Tell of each text whether it may hold a shaped secret. One pass of RE2 spares nearly all Python's slower `re`."""
    if not texts:  # Compiling the pattern takes milliseconds.
        return []
    return list(
        pc.match_substring_regex(pa.array(texts, pa.large_string()), MAY_HOLD_SHAPED_SECRET).to_pylist()
    )
