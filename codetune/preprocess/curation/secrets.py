"""Redacts the secrets and e-mail addresses in documents, and the secrets in the names of their origins.

A "shaped" secret is known by its own form, as an API key is. A "named" one is known by the name that it is given.
"""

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
    """Redact secrets and e-mail addresses, and return the documents that stay. Mode "drop" drops any with a secret."""
    # A gap record is code in parts, for FIM. Without their separator, a secret that spans two parts is seen.
    texts = [document.text.replace("\x1e", "") if document.gap else document.text for document in documents]
    may_hold_shaped = _may_hold_shaped(texts)
    for document, maybe_shaped in zip(documents, may_hold_shaped, strict=True):
        if document.conversation:
            _redact_conversation(document, document.conversation, maybe_shaped)
        elif document.gap:
            _redact_gap(document, document.gap, maybe_shaped)
        else:
            document.change(_without_secrets(document.text, document, maybe_shaped), "secret_redacted")
            document.change(redact_emails(document.text), "email_redacted")
        if mode == "drop" and "secret_redacted" in document.changes:
            document.dropped = "secret"
    return [document for document in documents if not document.dropped]


def redact_origins(documents: list[Document]) -> None:
    """Redact the names that the ledger keeps, since a repository may be named by a URL with a token in it."""
    names = [f"{named.repo} {named.path} {named.location}" for named in documents]
    for document, name, maybe_shaped in zip(documents, names, _may_hold_shaped(names), strict=True):
        if maybe_shaped or ("=" in name and redact_named(name) != name):
            document.repo = document.repo and redact(document.repo)
            document.path = document.path and redact(document.path)
            document.location = redact(document.location)


def _without_secrets(text: str, document: Document, maybe_shaped: bool) -> str:
    if maybe_shaped:
        text = redact_shaped(text)
    return redact_named(text, is_settings=document.language in _SETTINGS)


def _redact_conversation(document: Document, conversation: Conversation, maybe_shaped: bool) -> None:
    """Redact each string of a conversation.

    Secrets are first looked for in the whole text, since a tool call has a secret and its name in separate strings.
    """
    if maybe_shaped or redact_named(document.text) != document.text:
        secrets = secrets_in(document.text)
        conversation = conversation.edited(lambda text: REDACTED if text in secrets else redact(text))
        document.change(conversation, "secret_redacted")
    if "@" in document.text:
        document.change(conversation.edited(redact_emails), "email_redacted")


def _redact_gap(document: Document, gap: GapRecord, maybe_shaped: bool) -> None:
    """Redact each part of a gap record, and drop the record if redacting it as one text gives another result.

    The results differ if a secret spans two parts, or lies in another part than its name, so that it would be missed.
    """
    whole = redact_emails(_without_secrets("".join(gap), document, maybe_shaped))
    gap = gap.edited(lambda text: _without_secrets(text, document, maybe_shaped))
    document.change(gap, "secret_redacted")
    gap = gap.edited(redact_emails)
    document.change(gap, "email_redacted")
    if "".join(gap) != whole:
        document.dropped = "secret"


def _may_hold_shaped(texts: list[str]) -> list[bool]:
    """Tell of each text whether it may hold a shaped secret. Arrow's RE2 spares most texts Python's slower `re`."""
    if not texts:  # Compiling the pattern takes milliseconds.
        return []
    return list(
        pc.match_substring_regex(pa.array(texts, pa.large_string()), MAY_HOLD_SHAPED_SECRET).to_pylist()
    )
