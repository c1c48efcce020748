"""A record's columns as one conversation: whole, as a pair, or as the better answer of a preference."""

import contextlib
import re
from typing import Any

import orjson

from codetune.encode.chat.messages import Conversation, Message
from codetune.errors import first_line
from codetune.preprocess.sources.chat_layouts.parts import UnreadableError, as_list, media, parsed
from codetune.preprocess.sources.chat_layouts.sharegpt import is_true
from codetune.preprocess.sources.chat_layouts.turns import read_tools, read_turns, text_of

_MEDIA_FILE = re.compile(
    r"^data:|\.(?:png|jpe?g|gif|webp|bmp|tiff?|svg|mp[34]|wav|flac|ogg|avi|mov|webm)\b|^\[.+\]$", re.I
)
_TURN_KEYS = {"role", "from", "call_id", "summary"}
_ROLE_IN_TEXT = re.compile(r"""["'](?:role|from)["']: ?["'](?:user|assistant|system|human|gpt)["']""")


def read_conversation(values: dict[str, Any]) -> Conversation:
    """From a record's values by role. Raises UnreadableError."""
    for role in ("images", "videos", "audios"):  # A plain name, as of a container's image, is none.
        if (value := values.get(role)) and (not isinstance(value, str) or _MEDIA_FILE.search(value)):
            raise media(role)
    if values.get("label") is not None and not is_true(values["label"]):
        raise UnreadableError("its label is false", "undesirable")
    try:
        request = _turns_or_text(values.get("prompt"))
        if isinstance(request, dict) and "messages" in request:  # OpenAI's preferences.
            values = values | {"prompt": request["messages"], "tools": request.get("tools")}
        messages = _with_answer(values)
        if (
            (system := text_of(_turns_or_text(values.get("system"))))
            and messages
            and messages[0]["role"] != "system"
        ):
            messages.insert(0, {"role": "system", "content": system})
        conversation = Conversation(messages, read_tools(values.get("tools")) or None)
        orjson.dumps(tuple(conversation))  # Refuses what is not JSON, or is nested over 255 deep.
    except KeyError as error:
        raise UnreadableError(f"the key {error} is missing") from error
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UnreadableError(f"a value has the wrong shape: {first_line(error):.80}") from error
    if not conversation.is_answered:
        raise UnreadableError("", "no_answer")
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise UnreadableError("", "no_prompt")
    return conversation


def _with_answer(values: dict[str, Any]) -> list[Message]:
    """As in TRL, answers in a prompt or before `chosen` are only read."""
    chosen = values.get("chosen")
    answer = _turns_or_text(values.get("response") if chosen in (None, "", []) else chosen)
    if answer is None and "messages" in values:
        return read_turns(values["messages"], "messages")
    asked = read_turns(values["messages"], "messages") if "messages" in values else _request(values)
    is_turns = isinstance(answer, list) and all(
        isinstance(turn, dict) and turn.keys() & _TURN_KEYS for turn in answer
    )
    if isinstance(answer, dict) and answer.keys() & _TURN_KEYS:
        answer, is_turns = [answer], True
    turns = (
        read_turns(answer, "the answer") if is_turns else [{"role": "assistant", "content": text_of(answer)}]
    )
    if chosen is not None:
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        if questions:  # It repeats the conversation from its start.
            opening = [turn for turn in asked[:1] if turn["role"] == "system" != turns[0]["role"]]
            asked, turns = opening + turns[: questions[-1] + 1], turns[questions[-1] + 1 :]
        elif asked and asked[-1]["role"] == "assistant":
            asked.pop()
    if chosen is None and not isinstance(_turns_or_text(values.get("prompt")), list):
        return asked + turns
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in asked] + turns


def _request(values: dict[str, Any]) -> list[Message]:
    if isinstance(prompt := _turns_or_text(values.get("prompt")), list):
        return read_turns(prompt, "the prompt")
    extras = [text for name in ("input", "context") if (text := text_of(values.get(name))).strip()]
    history = [turn for pair in as_list(values.get("history"), "history") for turn in _exchange(pair)]
    return [*history, {"role": "user", "content": "\n\n".join(filter(None, [text_of(prompt), *extras]))}]


def _exchange(pair: Any) -> list[Message]:
    if isinstance(pair, dict):
        return read_turns([pair], "history")
    return [
        {"role": role, "content": text_of(text)}
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _turns_or_text(value: Any) -> Any:
    """A table's cell holds turns as text."""
    if isinstance(value, str) and value.startswith(("[{", "{")) and _ROLE_IN_TEXT.search(value):
        with contextlib.suppress(UnreadableError):
            turns = parsed(value, "turns")
            listed = turns if isinstance(turns, list) else [turns]
            if all(isinstance(turn, dict) and turn.keys() & {"role", "from", "messages"} for turn in listed):
                return turns
    return value
