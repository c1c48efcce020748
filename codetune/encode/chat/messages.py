"""A conversation, in the one form that every layout is read into."""

from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

Message = dict[str, Any]

_BETWEEN_PARTS = "\n\x1e"  # With ASCII's record separator, a new part differs from a new line within one.


class Conversation(NamedTuple):
    messages: list[Message]  # As chat templates take them. An answer with a weight of 0 is not trained.
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None  # For the template.

    @property
    def is_answered(self) -> bool:
        """Tell whether it has an answer, and none that is blank."""
        answers = [message for message in self.messages if message["role"] == "assistant"]
        return bool(answers) and all(
            turn.get("content", "").strip() or turn.get("tool_calls") for turn in answers
        )

    def edited(self, edit: Callable[[str], str]) -> "Conversation":
        """Return a copy with `edit` applied to every string, however deep in a tool call."""

        def walk(value: Any) -> Any:
            if isinstance(value, dict):
                return {edit(key): walk(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(walk, value))
            return edit(value) if isinstance(value, str) else value

        return Conversation(walk(self.messages), walk(self.tools), walk(self.variables))

    def text(self) -> str:
        """Return the conversation as one text, in which to look for copies, secrets and benchmarks.

        Its parts are the tools, each value of each message, and the variables. What is no string becomes JSON.
        """
        parts: list[Any] = [self.tools if self.tools else ""]  # Without tools, the first part is empty.
        for message in self.messages:
            parts += [message[key] for key in sorted(message)]  # Sorted, so that copies give the same text.
        if self.variables:
            parts.append(self.variables)
        texts = [part if isinstance(part, str) else orjson.dumps(part).decode() for part in parts]
        return _BETWEEN_PARTS.join(texts)
