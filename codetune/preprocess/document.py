"""The one record that flows from a source through curation to the tokenizer."""

import hashlib
from dataclasses import dataclass, field


@dataclass(slots=True)
class Document:
    location: str  # The file, and the line or row in it.
    text: str = ""
    repo: str | None = None
    path: str | None = None
    licenses: list[str] | None = None
    language: str | None = None
    dropped: str | None = None  # The reason. A source sets it on a record that it could not read.
    changes: list[str] = field(default_factory=list)  # Each step that altered the text.

    def change(self, text: str, step: str) -> None:
        if text != self.text:
            self.text = text
            self.changes.append(step)


def draw(seed: int, purpose: str, content: bytes) -> float:
    """A number in [0, 1) that stands in for chance, so that choices depend on no order, worker or clock."""
    digest = hashlib.sha256(f"{seed} {purpose} ".encode() + content).digest()
    return (int.from_bytes(digest[:8]) >> 11) / (1 << 53)
