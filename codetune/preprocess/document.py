"""The one record that flows from a source through curation to the tokenizer."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]  # As chat templates take them. An answer with a weight of 0 is not trained.
    tools: list[Any] | None = None

    @property
    def is_answered(self) -> bool:
        """Whether it has an answer, and none that is blank."""
        answers = [message for message in self.messages if message["role"] == "assistant"]
        return bool(answers) and all(m.get("content", "").strip() or m.get("tool_calls") for m in answers)

    def edited(self, edit: Callable[[str], str]) -> "Conversation":
        """With `edit` applied to every string, however deep in a tool call."""

        def walk(value: Any) -> Any:
            if isinstance(value, dict):
                return {edit(key): walk(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(walk, value))
            return edit(value) if isinstance(value, str) else value

        return Conversation(walk(self.messages), walk(self.tools))

    def text(self) -> str:
        """All of it as one text, in which to look for copies, secrets and benchmarks."""
        parts = [self.tools or "", *(value for m in self.messages for _, value in sorted(m.items()))]
        return "\n\x1e".join(part if isinstance(part, str) else orjson.dumps(part).decode() for part in parts)


@dataclass(slots=True)
class Document:
    location: str  # The file, and the line or row in it.
    text: str = ""
    conversation: Conversation | None = None  # If there is one, `text` is made from it.
    repo: str | None = None
    path: str | None = None
    licenses: list[str] | None = None
    language: str | None = None
    dropped: str | None = None  # The reason. A source sets it on a record that it could not read.
    changes: list[str] = field(default_factory=list)  # Each step that altered the text.

    # The map phase fills in the rest. scratch.RECORDS says what each is for.
    content_hash: str | None = None
    source_bytes: int = 0
    characters: int = 0
    key: int = 0
    signature: bytes | None = None
    validation_draw: float = 0.0
    sampled: bool = False
    plain_text: str = ""  # Before SPy.
    plain_tokens: int = 0
    lengths: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def change(self, content: str | Conversation, step: str) -> None:
        if isinstance(content, Conversation):
            self.conversation, content = content, content.text()
        if content != self.text:
            self.text = content
            self.changes.append(step)


def draw(seed: int, purpose: str, content: bytes) -> float:
    """A number in [0, 1) that stands in for chance, so that choices depend on no order, worker or clock."""
    digest = hashlib.sha256(f"{seed} {purpose} ".encode() + content).digest()
    return (int.from_bytes(digest[:8]) >> 11) / (1 << 53)
