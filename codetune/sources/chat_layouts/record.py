"""Reads a record's columns as one conversation: whole, as a pair, or as the better answer of a preference."""

import contextlib
import re
from typing import Any

import orjson

from codetune.encode.chat.messages import Conversation, Message
from codetune.errors import first_line
from codetune.models.chat_template import RESERVED_VARIABLES
from codetune.sources.chat_layouts.parts import UnreadableError, as_list, media, parsed
from codetune.sources.chat_layouts.sharegpt import is_true
from codetune.sources.chat_layouts.turns import read_tools, read_turns, text_of

_MEDIA_FILE = re.compile(
    r"^(?:data:|https?://|[A-Za-z0-9+/=]{60,}$)|\.(?:png|jpe?g|gif|webp|bmp|tiff?|svg|mp[34]|wav|flac|ogg|avi|mov|webm)\b|^\[.+\]$",
    re.I,
)
_TURN_KEYS = {"role", "from", "call_id", "summary"}
_ROLE_IN_TEXT = re.compile(r"""["'](?:role|from)["']: ?["'](?:user|assistant|system|human|gpt)["']""")


def read_conversation(values: dict[str, Any]) -> Conversation:
    """Return a record's conversation, or raise UnreadableError.

    `values` has its cells by what each column is for, such as "prompt", "tools" or "kto" (KTO's good-or-bad label).
    """
    for role in ("images", "videos", "audios"):
        value = values.get(role)
        # A plain name, such as that of a container's image, is not media.
        if value and (not isinstance(value, str) or _MEDIA_FILE.search(value)):
            raise media(role)
    if str(values.get("label")).strip().lower() == "false" or not is_true(values.get("kto")):
        raise UnreadableError("its label is false", "undesirable")
    try:
        values = _with_turns_parsed(values)
        request = values.get("prompt")
        if isinstance(request, dict) and "messages" in request:  # OpenAI's preferences.
            values = values | {"prompt": request["messages"], "tools": request.get("tools")}
        messages = _messages_of(values)
        system = text_of(values.get("system"))
        if system and messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        conversation = Conversation(messages, read_tools(values.get("tools")) or None, _variables(values))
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


def _variables(values: dict[str, Any]) -> dict[str, Any] | None:
    """Return a record's `chat_template_kwargs`, such as Qwen3's `enable_thinking`."""
    variables = parsed(values.get("variables"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise UnreadableError("chat_template_kwargs is not an object")
    if taken := [name for name in variables if name in RESERVED_VARIABLES]:
        raise UnreadableError(f"chat_template_kwargs may not set {taken[0]}")
    return {name: value for name, value in variables.items() if value is not None} or None


def _messages_of(values: dict[str, Any]) -> list[Message]:
    """Return a record's turns. The answer is `chosen` if filled, else one that ends `messages`, else `response`."""
    has_chosen = values.get("chosen") not in (None, "", [])
    answer = values.get("chosen" if has_chosen else "response")
    if "messages" not in values:
        return _with_answer(_request(values), answer, values)
    turns = read_turns(values["messages"], "messages")
    if not has_chosen and turns and turns[-1]["role"] == "assistant":
        is_preference = values.get("rejected") is not None  # ms-swift's chosen answer is the last turn.
        return [*_untrained(turns[:-1]), turns[-1]] if is_preference else turns
    has_separate_answer = answer is not None or "chosen" in values
    return _with_answer(turns, answer, values) if has_separate_answer else turns


def _with_answer(asked: list[Message], answer: Any, values: dict[str, Any]) -> list[Message]:
    """Return the turns `asked` followed by those in the cell `answer`. Both come from the record `values`.

    The assistant's turns in `asked` are not trained for a preference or a listed prompt (as in TRL), or a blank answer.
    """
    chosen = values.get("chosen")
    # Gemini's preferences give each candidate a score.
    if isinstance(answer, list) and all(isinstance(item, dict) and "score" in item for item in answer):
        answer = chosen = max(answer, key=lambda candidate: candidate["score"])["completion"]
    turns = _as_turns(answer)
    if chosen is not None:
        asked, turns = _without_overlap(asked, turns)
    is_preference = "chosen" in values or chosen is not None
    if is_preference or isinstance(values.get("prompt"), list):
        return _untrained(asked) + turns
    is_blank = not any(turn.get("content") or turn.get("tool_calls") for turn in turns)
    return _untrained(asked) if is_blank else asked + turns


def _as_turns(answer: Any) -> list[Message]:
    """Read an answer that may be a text, one turn, or a list of turns."""
    items = answer if isinstance(answer, list) else [answer]
    if all(isinstance(item, dict) and item.keys() & _TURN_KEYS for item in items):
        return read_turns(items, "the answer")
    return [{"role": "assistant", "content": text_of(answer)}]


def _without_overlap(asked: list[Message], chosen: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return a preference's request and answer, without the turns that one repeats of the other."""
    opener = next((turn["role"] for turn in chosen if turn["role"] != "system"), None)
    if opener == "user":  # The chosen turns repeat the conversation from its start.
        end = 1 + max(index for index, turn in enumerate(chosen) if turn["role"] == "user")
        has_lost_system = bool(asked) and asked[0]["role"] == "system" and chosen[0]["role"] != "system"
        system = asked[:1] if has_lost_system else []
        return system + chosen[:end], chosen[end:]
    if asked and asked[-1]["role"] == "assistant":  # The chosen answer takes this one's place.
        return asked[:-1], chosen
    return asked, chosen


def _untrained(turns: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _request(values: dict[str, Any]) -> list[Message]:
    """Return the turns before a pair's answer: its history, then its prompt with any input and context."""
    prompt = values.get("prompt")
    if isinstance(prompt, list):
        return read_turns(prompt, "the prompt")
    extras = [text_of(values.get(name)) for name in ("input", "context")]
    history = [turn for pair in as_list(values.get("history"), "history") for turn in _exchange(pair)]
    parts = [text_of(prompt), *filter(str.strip, extras)]
    return [*history, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def _exchange(pair: Any) -> list[Message]:
    """Read one entry of a history, which is a turn or a pair of the user's and the assistant's texts."""
    if isinstance(pair, dict):
        return read_turns([pair], "history")
    return [
        {"role": role, "content": text_of(text)}
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _with_turns_parsed(values: dict[str, Any]) -> dict[str, Any]:
    """Parse the prompt, response and chosen cells that spell out turns as text, such as '[{"role": "user", ...}]'.

    If one of these cells is plain text, the others may only be quoting turns, so none is parsed. The exception is a
    plain prompt in a record with `chosen`.
    """
    found = {
        role: _turns_or_text(values[role]) for role in ("prompt", "response", "chosen") if role in values
    }
    chosen = found.get("chosen")
    if isinstance(chosen, str) and chosen.startswith("\n\nHuman:"):  # As hh-rlhf.
        _, *parts = re.split(r"\n\n(Human|Assistant): ?", chosen)
        found["chosen"] = [
            {"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)
        ]
    is_turns = [
        not isinstance(value, str)
        for role, value in found.items()
        if role != "prompt" or "chosen" not in found
    ]
    return values | found if all(is_turns) else values


def _turns_or_text(value: Any) -> Any:
    """Return the turns that a cell spells out as JSON or Python, or else the cell as it is."""
    if isinstance(value, str) and value.startswith(("[{", "{")) and _ROLE_IN_TEXT.search(value):
        with contextlib.suppress(UnreadableError):
            turns = parsed(value, "turns")
            listed = turns if isinstance(turns, list) else [turns]
            if all(isinstance(turn, dict) and turn.keys() & {"role", "from", "messages"} for turn in listed):
                return turns
    return value
