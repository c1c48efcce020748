"""Templates disagree on the form of a tool call. This finds, by trying, the one that a template takes."""

import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from codetune.encode.chat.messages import Conversation, Message

Render = Callable[[Conversation], str]  # Empty if the template rejects it.

ARGUMENT = "zqargument"
RESULT = "zqresult"


class CallForm(NamedTuple):
    # Whether each call and result needs an id of nine characters, and a result its tool's name.
    has_ids: bool = False
    has_string_arguments: bool = False
    no_content: tuple[Any, ...] = ()  # The content for a call without text: ("",), (None,), or () for no key.
    takes_text: bool = True  # If not, text beside a call would hide the call.

    def apply(self, conversation: Conversation) -> Conversation:
        """Return the conversation with its calls and their results in this form."""
        messages: list[Message] = []
        ids = (f"call{number:05d}" for number in itertools.count(1))
        waiting: list[tuple[Any, Message]] = []  # (Original id, formed call) of each call without a result.
        for message in conversation.messages:
            if calls := message.get("tool_calls"):
                formed = [self._call(call) | ({"id": next(ids)} if self.has_ids else {}) for call in calls]
                waiting = [(call.get("id"), new) for call, new in zip(calls, formed, strict=True)]
                message = message | {"tool_calls": formed}
                if self.no_content and not (message.get("content") and self.takes_text):
                    message["content"] = self.no_content[0]
            elif message["role"] == "tool" and self.has_ids and waiting:
                original_ids = [original_id for original_id, _ in waiting]
                named = message.get("tool_call_id")
                # A result that names none of the calls answers the earliest.
                _, call = waiting.pop(original_ids.index(named) if named in original_ids else 0)
                message = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
            messages.append(message)
        return conversation._replace(messages=messages)

    def _call(self, call: Message) -> Message:
        function = call["function"]
        if self.has_string_arguments:
            function = function | {"arguments": json.dumps(function.get("arguments", {}), ensure_ascii=False)}
        return call | {"function": function}


def example_with_calls(count: int = 1, text: str | None = None) -> Conversation:
    """Return a conversation of a question, calls and their results, with which to try a template."""
    names = [f"zqtool{number}" for number in range(count)]
    calls = [
        {"type": "function", "function": {"name": name, "arguments": {"path": ARGUMENT + name}}}
        for name in names
    ]
    parameters = {
        "type": "object",
        "properties": {"path": {"type": "string", "description": "A"}},
        "required": ["path"],
    }
    tools = [
        {"type": "function", "function": {"name": name, "description": "A", "parameters": parameters}}
        for name in names
    ]
    turn = {"role": "assistant", "tool_calls": calls} | ({"content": text} if text else {})
    results = [{"role": "tool", "content": RESULT} for _ in names]
    return Conversation([{"role": "user", "content": "Hello"}, turn, *results], tools)


def find_call_form(render: Render) -> CallForm | None:
    """Return the first form that the template renders rightly, or None if it shows no calls."""
    no_contents: list[tuple[Any, ...]] = [(), ("",), (None,)]
    for has_ids, as_string, no_content in itertools.product((False, True), (False, True), no_contents):
        form = CallForm(has_ids, as_string, no_content)
        text = render(form.apply(example_with_calls()))
        is_misprinted = "{'path'" in text or '\\"path' in text  # As Python's dict, or encoded twice.
        if ARGUMENT in text and not is_misprinted:
            if ARGUMENT in render(form.apply(example_with_calls(text="Look."))):
                return form
            return form._replace(takes_text=False)
    return None
