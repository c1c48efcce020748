"""A list of turns in any layout, as the messages that chat templates take. To add a layout, add it to _LAYOUTS."""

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
    turns = [turn for record in as_list(value, name) for turn in _turns_in(record, name)]
    if turns and isinstance(candidates := turns[-1].get("candidates"), list):  # Amazon Nova's preferences.
        preferred = [one for one in candidates if one.get("preferenceLabel") == "preferred"]
        last = {"role": "assistant", "content": preferred[0]["content"] if preferred else None}
        turns = [
            *(turn | {"weight": 0} if _speaker(turn) == "assistant" else turn for turn in turns[:-1]),
            last,
        ]
    masks = {
        sharegpt.is_true(turn["mask"])
        for turn in turns
        if "mask" in turn and _speaker(turn) in ("user", "human")
    }
    messages: list[Message] = []
    for turn in turns:
        # These layouts give a turn's thought, text and calls each a record of its own.
        is_apart = _speaker(turn) in sharegpt.CALLING_ROLES or (
            "type" in turn and "role" not in turn and "from" not in turn
        )
        for message in _messages(turn, masks.copy().pop() if len(masks) == 1 else None):
            last = messages[-1] if messages else {}
            is_unfinished = is_apart or (not last.get("content") and not last.get("tool_calls"))
            if (
                message["role"] == last.get("role") == "assistant"
                and is_unfinished
                and last.get("weight") == message.get("weight")
            ):
                _join(last, message)
            else:
                messages.append(message)
    _name_results(messages)
    return messages


def read_tools(value: Any) -> list[Any]:
    tools = parsed(value, "tools")
    tools = (
        tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    )  # As Bedrock's toolConfig has them.
    found: list[Any] = []
    for tool in as_list(tools, "tools"):
        tool = without_nulls(parsed(tool, "tools"), depth=2)
        read = (own for layout in _LAYOUTS if (own := layout.read_tools(tool)) is not None)
        found += next(read, [tool])  # A provider's built-in tool stays as it is.
    return found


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
    if not isinstance(record := without_nulls(parsed(record, name)), dict):
        raise UnreadableError(f"{name!r} holds a {type(record).__name__} where a turn belongs")
    if record.keys() & {*_ROLE_KEYS, "type", "parts"}:
        return [record]
    if pair := [{"role": key, "content": text} for key, text in record.items() if key in sharegpt.ROLES]:
        return sorted(
            pair, key=lambda turn: sharegpt.ROLES[turn["role"]] == "assistant"
        )  # ms-swift's exchanges.
    raise UnreadableError(f"a turn has no key 'role', only {', '.join(map(repr, list(record)[:5]))}")


def _speaker(turn: dict[str, Any]) -> str:
    return str(next((turn[key] for key in _ROLE_KEYS if key in turn), "")).strip().lower()


def _messages(turn: dict[str, Any], untrained_mask: bool | None) -> list[Message]:
    speaker = _speaker(turn)
    content = next((turn[key] for key in _CONTENT_KEYS if turn.get(key) not in (None, "")), None)
    if not speaker:  # An item of OpenAI's Responses is a part by itself. Gemini leaves out the user's role.
        content, turn, speaker = (content, turn, "user") if "parts" in turn else ([turn], {}, "assistant")
    if speaker not in sharegpt.ROLES:
        raise UnreadableError(f"the role {speaker!r} is unknown")
    if kinds := [key for key in _MEDIA_KEYS if turn.get(key)]:
        raise media(kinds[0])
    role = sharegpt.ROLES[speaker]
    rest = {k: v for k, v in turn.items() if k not in _READ_KEYS and v != []}
    if role == "tool" and not _holds_results(content):
        return [{"role": role, "content": _result_text(content)} | rest]
    parts = (
        sharegpt.read_calls(content)
        if speaker in sharegpt.CALLING_ROLES
        else _parts(content or turn.get("refusal") if content in (None, []) else content)
    )
    for key in ("tool_calls", "function_call"):
        calls = parsed(turn.get(key), key)
        for call in [calls] if isinstance(calls, dict) else as_list(calls, key):
            parts += _parts(
                [
                    call
                    if call.keys() & {"function", "custom"}
                    else {"function": {"arguments": call.get("args")} | call, "id": call.get("id")}
                ]
            )
    results = [_result(part) for part in parts if isinstance(part, Result)]
    if results and len(results) == len(parts):
        return results
    message = _said(role, parts) | rest
    if role == "assistant" and not sharegpt.is_trained(turn, content, untrained_mask):
        message["weight"] = 0
    return [message, *results] if role == "assistant" else [*results, message]


def _said(role: str, parts: list[Part]) -> Message:
    message: Message = {"role": role}
    text = "".join(p.text for p in parts if isinstance(p, Text))
    calls = [p for p in parts if isinstance(p, Call)]
    if role != "assistant" and (calls or any(isinstance(part, Thought) for part in parts)):
        raise UnreadableError(f"a turn of the role {role!r} holds a {'call' if calls else 'thought'}")
    if text or not calls:
        message["content"] = text
    if thoughts := [part.text for part in parts if isinstance(part, Thought) and part.text]:
        message["reasoning_content"] = "\n\n".join(thoughts)
    return message | ({"tool_calls": list(map(_call, calls))} if calls else {})


def _parts(content: Any) -> list[Part]:
    if isinstance(content, bytes):
        raise UnreadableError("a content is bytes")
    if not isinstance(content, list | dict):
        return [] if content is None else [Text(str(content))]
    parts: list[Part] = []
    for part in [content] if isinstance(content, dict) else content:
        if isinstance(part := without_nulls(part), str):
            parts.append(Text(part))
        elif (
            read := next((own for layout in _LAYOUTS if (own := layout.read_part(part)) is not None), None)
        ) is None:
            raise UnreadableError(f"the part {part.get('type') or next(iter(part), '')!r} is unknown")
        else:
            parts += read
    return parts


def _call(call: Call) -> Message:
    """OpenAI stores the arguments as a string of JSON, which a template would encode a second time."""
    function = {"name": call.name, "arguments": parsed(call.arguments, f"arguments of {call.name}") or {}}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}


def _holds_results(content: Any) -> bool:
    keys = {"functionResponse", "function_response", "toolResult", "tool_use_id"}
    return isinstance(content, list) and any(
        isinstance(part, dict) and without_nulls(part).keys() & keys for part in content
    )


def _result(result: Result) -> Message:
    named = {"tool_call_id": result.id, "name": result.name}
    return {"role": "tool", "content": _result_text(result.content)} | {k: v for k, v in named.items() if v}


def _result_text(content: Any) -> str:
    """A tool may return any JSON, and only a list whose items look like parts is read as parts."""
    keys = {"text", "json", "image", "document", "source", "image_url"}
    if isinstance(content, list) and all(
        isinstance(part, dict) and part.keys() & keys and (len(without_nulls(part)) == 1 or "type" in part)
        for part in content
    ):
        return "\n".join(text_of([part]) for part in content)
    return json_text(content) if isinstance(content, list | dict) else text_of(content)


def _join(message: Message, more: Message) -> None:
    for key, value in more.items():
        message[key] = (
            message[key] + value
            if key in ("content", "reasoning_content", "tool_calls") and key in message
            else value
        )
    if "tool_calls" in message and not message.get("content"):
        message.pop("content", None)


def _name_results(messages: list[Message]) -> None:
    """Layouts link a result to its call by id, by name or by order, and templates ask for either of the first two."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
        elif message["role"] == "tool" and waiting:
            same = (n for n, call in enumerate(waiting) if call.get("id", "") == message.get("tool_call_id"))
            call = waiting.pop(next(same, 0))
            message.setdefault("name", call["function"]["name"])
            if "id" in call:
                message.setdefault("tool_call_id", call["id"])
