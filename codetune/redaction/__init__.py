"""Finds credentials and e-mail addresses in a text. Only their own characters are replaced, so code still parses."""

from codetune.redaction.named import named_secrets, redact_named
from codetune.redaction.shapes import redact_shaped, shaped_secrets


def redact(text: str) -> str:
    """Return a text with each credential in it replaced."""
    return redact_named(redact_shaped(text))


def secrets_in(text: str) -> set[str]:
    """Return the credentials that are known by what stands around them, so that they can be found alone too."""
    return shaped_secrets(text) | {text[start:end] for start, end in named_secrets(text)}
