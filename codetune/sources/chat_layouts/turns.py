"""Turns a list of turns in any layout into the messages that chat templates take. A new layout goes in _LAYOUTS."""

from collections.abc import Iterable
from typing import Any

from codetune.encode.chat.messages import Message
from codetune.sources.chat_layouts import anthropic, bedrock, gemini, openai, sharegpt
from codetune.sources.chat_layouts.parts import (
    Call,
    Part,
    Result,
    Text,
    Thought,
    UnreadableError,
    as_list,
    json_text,
    media,
    parsed,
)

# Each has `read_part` and `read_tools`, which return None for what is not theirs.
_LAYOUTS: list[Any] = [anthropic, bedrock, gemini, openai]

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "parts", "text", "system_prompt")
_MEDIA_KEYS = ("images", "image", "videos", "audios", "audio")
_READ_KEYS = (*_ROLE_KEYS, *_CONTENT_KEYS, *sharegpt.FLAGS, "tool_calls", "function_call", "refusal")


def read_turns(value: Any, name: str) -> list[Message]:
    """Return the messages in a cell of turns. `name` is for error messages.

    Two assistant messages in a row are joined if they have the same weight, and the second is only a piece of an
    answer or the first has neither text nor calls.
    """
    turns = [turn for record in as_list(value, name) for turn in _turns_in(record, name)]
    if turns and isinstance(turns[-1].get("candidates"), list):
        turns = _with_preferred_candidate(turns)
    untrained_mask = _mask_of_the_user(turns)
    messages: list[Message] = []
    for turn in turns:
        # OpenAI's Responses and ShareGPT's calling roles give a turn's thought, text and calls a record each.
        is_bare_part = "type" in turn and "role" not in turn and "from" not in turn
        is_piece = is_bare_part or _speaker(turn) in sharegpt.CALLING_ROLES
        for message in _messages(turn, untrained_mask):
            last = messages[-1] if messages else {}
            continues_last = is_piece or not (last.get("content") or last.get("tool_calls"))
            are_answers = message["role"] == last.get("role") == "assistant"
            if are_answers and continues_last and last.get("weight") == message.get("weight"):
                _join(last, message)
            else:
                messages.append(message)
    _name_results(messages)
    return messages


def _with_preferred_candidate(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replace the candidates that end Amazon Nova's preferences by the preferred one, and train no earlier answer."""
    *earlier, last = turns
    preferred = [answer for answer in last["candidates"] if answer.get("preferenceLabel") == "preferred"]
    untrained = [turn | {"weight": 0} if _speaker(turn) == "assistant" else turn for turn in earlier]
    return [*untrained, {"role": "assistant", "content": preferred[0]["content"] if preferred else None}]


def _mask_of_the_user(turns: list[dict[str, Any]]) -> bool | None:
    """Return the value of `mask` that means untrained, which is the one on the user's turns, or None if unclear."""
    users = [turn for turn in turns if _speaker(turn) in ("user", "human")]
    masks = {sharegpt.is_true(turn["mask"]) for turn in users if "mask" in turn}
    return masks.pop() if len(masks) == 1 else None


def read_tools(value: Any) -> list[Any]:
    """Return a cell's tools in OpenAI's layout."""
    tools = parsed(value, "tools")
    if isinstance(tools, dict):  # Bedrock's toolConfig holds the list.
        tools = tools.get("tools", [tools])
    found: list[Any] = []
    for entry in as_list(tools, "tools"):
        tool = without_nulls(parsed(entry, "tools"), depth=2)
        read = _by_any_layout(layout.read_tools(tool) for layout in _LAYOUTS)
        found += [tool] if read is None else read  # A provider's built-in tool stays as it is.
    return found


def _by_any_layout(readings: Iterable[list[Any] | None]) -> list[Any] | None:
    return next((reading for reading in readings if reading is not None), None)


def text_of(content: Any) -> str:
    parts = _parts(content.get("parts", [content]) if isinstance(content, dict) else content)
    if others := [type(part).__name__.lower() for part in parts if not isinstance(part, Text)]:
        raise UnreadableError(f"a {others[0]} stands where only text can")
    return "".join(part[0] for part in parts)


def without_nulls(record: Any, depth: int = 1) -> Any:
    if not isinstance(record, dict) or not depth:
        return record
    return {key: without_nulls(value, depth - 1) for key, value in record.items() if value is not None}


def _turns_in(record: Any, name: str) -> list[dict[str, Any]]:
    """Return a record as one turn, or ms-swift's {"human": ..., "assistant": ...} as several, the assistant's last."""
    record = without_nulls(parsed(record, name))
    if not isinstance(record, dict):
        raise UnreadableError(f"{name!r} holds a {type(record).__name__} where a turn belongs")
    if record.keys() & {*_ROLE_KEYS, "type", "parts"}:
        return [record]
    if pair := [{"role": key, "content": text} for key, text in record.items() if key in sharegpt.ROLES]:
        return sorted(pair, key=lambda turn: sharegpt.ROLES[turn["role"]] == "assistant")
    raise UnreadableError(f"a turn has no key 'role', only {', '.join(map(repr, list(record)[:5]))}")


def _speaker(turn: dict[str, Any]) -> str:
    return str(next((turn[key] for key in _ROLE_KEYS if key in turn), "")).strip().lower()


def _messages(turn: dict[str, Any], untrained_mask: bool | None) -> list[Message]:
    """Return a turn's message, with one more for each tool's result that it holds.

    An assistant's turn that its flags exclude gets a weight of 0. `untrained_mask` is the `mask` that excludes one.
    """
    speaker = _speaker(turn)
    content = next((turn[key] for key in _CONTENT_KEYS if turn.get(key) not in (None, "")), None)
    if not speaker and "parts" in turn:  # Gemini may leave out the user's role.
        speaker = "user"
    elif not speaker:  # An item of OpenAI's Responses is a part by itself.
        speaker = "assistant"
        content = [turn]
        turn = {}
    if speaker not in sharegpt.ROLES:
        raise UnreadableError(f"the role {speaker!r} is unknown")
    if kinds := [key for key in _MEDIA_KEYS if turn.get(key)]:
        raise media(kinds[0])
    role = sharegpt.ROLES[speaker]
    other_fields = {key: value for key, value in turn.items() if key not in _READ_KEYS and value != []}
    if role == "tool" and not _holds_results(content):
        return [{"role": role, "content": _result_text(content)} | other_fields]

    if speaker in sharegpt.CALLING_ROLES:
        parts = sharegpt.read_calls(content)
    else:
        parts = _parts(turn.get("refusal") if content in (None, []) else content)
    parts += _calls_beside_content(turn)
    results = [_result(part) for part in parts if isinstance(part, Result)]
    if results and len(results) == len(parts):
        return results
    message = _said(role, parts) | other_fields
    if role == "assistant" and not sharegpt.is_trained(turn, content, untrained_mask):
        message["weight"] = 0
    return [message, *results] if role == "assistant" else [*results, message]


def _calls_beside_content(turn: dict[str, Any]) -> list[Part]:
    """Return the calls that a turn has under `tool_calls` or `function_call`."""
    parts = []
    for key in ("tool_calls", "function_call"):
        calls = parsed(turn.get(key), key)
        for call in [calls] if isinstance(calls, dict) else as_list(calls, key):
            if not call.keys() & {"function", "custom"}:  # Its name and arguments are not nested.
                call = {"function": {"arguments": call.get("args")} | call, "id": call.get("id")}
            parts += _parts([call])
    return parts


def _said(role: str, parts: list[Part]) -> Message:
    """Return the message that holds a turn's text, thoughts and calls."""
    message: Message = {"role": role}
    text = "".join(part.text for part in parts if isinstance(part, Text))
    calls = [part for part in parts if isinstance(part, Call)]
    if role != "assistant" and (calls or any(isinstance(part, Thought) for part in parts)):
        raise UnreadableError(f"a turn of the role {role!r} holds a {'call' if calls else 'thought'}")
    if text or not calls:
        message["content"] = text
    if thoughts := [part.text for part in parts if isinstance(part, Thought) and part.text]:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    return message


def _parts(content: Any) -> list[Part]:
    """Read a content, which may be a plain value, one part or a list of parts in any layout."""
    if isinstance(content, bytes):
        raise UnreadableError("a content is bytes")
    if not isinstance(content, list | dict):
        return [] if content is None else [Text(str(content))]
    parts: list[Part] = []
    for part in [content] if isinstance(content, dict) else content:
        part = without_nulls(part)
        if isinstance(part, str):
            parts.append(Text(part))
            continue
        read = _by_any_layout(layout.read_part(part) for layout in _LAYOUTS)
        if read is None:
            raise UnreadableError(f"the part {part.get('type') or next(iter(part), '')!r} is unknown")
        parts += read
    return parts


def _call(call: Call) -> Message:
    """Return a call with its arguments parsed, since a template would encode OpenAI's string of JSON a second time."""
    function = {"name": call.name, "arguments": parsed(call.arguments, f"arguments of {call.name}") or {}}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}


def _holds_results(content: Any) -> bool:
    keys = {"functionResponse", "function_response", "toolResult", "tool_use_id"}
    return isinstance(content, list) and any(
        isinstance(part, dict) and without_nulls(part).keys() & keys for part in content
    )


def _result(result: Result) -> Message:
    named = {"tool_call_id": result.id, "name": result.name}
    return {"role": "tool", "content": _result_text(result.content)} | {
        key: value for key, value in named.items() if value
    }


def _result_text(content: Any) -> str:
    """A tool may return any JSON, and only a list whose items look like parts is read as parts."""
    if isinstance(content, list) and all(map(_is_part, content)):
        return "\n".join(text_of([part]) for part in content)
    return json_text(content) if isinstance(content, list | dict) else text_of(content)


def _is_part(item: Any) -> bool:
    """Tell whether an item of a tool's result is a layout's part, as opposed to the tool's own JSON."""
    if not isinstance(item, dict):
        return False
    item = without_nulls(item)
    if item.get("type") == "text" and item.keys() <= {"type", "value"}:  # LlamaFactory's.
        return "value" in item
    keys = {"text", "json", "image", "document", "source", "image_url"}
    return bool(item.keys() & keys) and (len(item) == 1 or "type" in item)


def _join(message: Message, more: Message) -> None:
    """Merge `more` into `message`. Texts, thoughts and calls are appended, and other fields are overwritten."""
    for key, value in more.items():
        if key in ("content", "reasoning_content", "tool_calls") and key in message:
            value = message[key] + value
        message[key] = value
    if "tool_calls" in message and not message.get("content"):
        message.pop("content", None)


def _name_results(messages: list[Message]) -> None:
    """Give each tool's result its call's id and name, since templates ask for either.

    A result is matched to its call by id, or else by name, or else by their order.
    """
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
        elif message["role"] == "tool" and waiting:
            same_id = [call for call in waiting if call.get("id", "") == message.get("tool_call_id")]
            same_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            call = (same_id or same_name or waiting)[0]
            waiting.remove(call)
            message.setdefault("name", call["function"]["name"])
            if "id" in call:
                message.setdefault("tool_call_id", call["id"])
