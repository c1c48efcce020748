"""Pairs, Alpaca, ShareGPT and OpenAI records, all as the messages that chat templates take."""

from typing import Any

import orjson

from codetune.encode.chat.messages import Conversation, Message

_ROLES = {
    spelling: role
    for role, spellings in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bot model ai function_call",
        "tool": "tool function observation ipython",
    }.items()
    for spelling in spellings.split()
}


def read_conversation(values: dict[str, Any]) -> Conversation | str:
    """From a record's values by role. A string is the reason to drop it."""
    try:
        messages = _messages(values["messages"]) if "messages" in values else _pair(values)
        if values.get("system") and messages and messages[0]["role"] != "system":
            messages.insert(0, _turn("system", values["system"]))
        conversation = Conversation(messages, _list(values.get("tools")) or None)
        orjson.dumps(tuple(conversation))  # Refuses what is not JSON, or is nested over 255 deep.
    except (TypeError, ValueError, KeyError, AttributeError):
        return "bad_conversation"
    if not conversation.is_answered:
        return "no_answer"
    is_asked = any(m["role"] == "user" and m["content"].strip() for m in messages)
    return conversation if is_asked else "no_prompt"


def _pair(values: dict[str, Any]) -> list[Message]:
    prompt, response = values["prompt"], values["response"]
    if isinstance(prompt, list):  # As TRL has it: whatever the prompt's turns say, only the rest is trained.
        asked = [m | {"weight": 0} if m["role"] == "assistant" else m for m in _messages(prompt)]
        return asked + (_messages(response) if isinstance(response, list) else [_turn("assistant", response)])
    if extras := [text for name in ("input", "context") if (text := _content(values.get(name))).strip()]:
        prompt = "\n\n".join(filter(None, [_content(prompt), *extras]))
    exchanges = [*_list(values.get("history")), (prompt, response)]
    return [_turn(*turn) for pair in exchanges for turn in zip(("user", "assistant"), pair, strict=True)]


def _messages(value: Any) -> list[Message]:
    messages = []
    for record in _list(value):
        message = {key: item for key, item in record.items() if item not in (None, [])}
        speaker = (message.pop("role", None) or message.pop("from")).strip().lower()
        content = message.pop("content" if "content" in message else "value", None)
        if speaker == "function_call":  # ShareGPT's way.
            message["function_call"], content = orjson.loads(content), None
        if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
            message["tool_calls"] = list(map(_call, [calls] if isinstance(calls, dict) else _list(calls)))
        is_call = content is None and calls
        messages.append(({"role": _ROLES[speaker]} if is_call else _turn(_ROLES[speaker], content)) | message)
    return messages


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI stores the arguments as a string of JSON, which a template would encode a second time."""
    call = call if "function" in call else {"type": "function", "function": call}
    if isinstance(arguments := call["function"].get("arguments"), str):
        return call | {"function": call["function"] | {"arguments": orjson.loads(arguments or "{}")}}
    return call


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": _content(content)}


def _content(value: Any) -> str:
    if isinstance(value, list):  # Parts, of which only text can be trained.
        return "".join(part["text"] for part in value)
    if isinstance(value, dict | bytes):
        raise TypeError
    return "" if value is None else str(value)


def _list(value: Any) -> list[Any]:
    value = orjson.loads(value) if value and isinstance(value, str) else value or []
    if not isinstance(value, list):
        raise TypeError
    return value
