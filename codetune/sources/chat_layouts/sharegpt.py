"""ShareGPT's roles, as LlamaFactory, ms-swift and axolotl extend them, and those tools' flags on a turn."""

import re
from typing import Any

from codetune.sources.chat_layouts.parts import Call, Part, Thought, UnreadableError, parsed

ROLES = {
    spelling: role
    for role, spellings in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bot model ai function_call tool_call",
        "tool": "tool function observation ipython tool_response function_response tool_result",
    }.items()
    for spelling in spellings.split()
}
CALLING_ROLES = ("function_call", "tool_call")  # Their text is the JSON of a call, or of several.

_TRAINS = (
    "weight",
    "loss",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
    "train_on_turn",
    "learn",
    "label",
)
_MASKS = ("masked", "is_demo", "ignore")
_IN_PARTS = ("train_detail", "training_detail")
FLAGS = (*_TRAINS, *_MASKS, *_IN_PARTS, "mask")

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_calls(text: Any) -> list[Part]:
    thought = _THOUGHT.match(text) if isinstance(text, str) else None
    text = text[thought.end() :] if thought else text
    is_tagged = isinstance(text, str) and text.lstrip().startswith("<tool_call>")
    found = [parsed(one, "a call") for one in (_TAGGED.findall(text) if is_tagged else [text])]
    calls = [call for one in found for call in (one if isinstance(one, list) else [one])]
    thoughts: list[Part] = [Thought(thought[1].strip())] if thought else []
    return thoughts + [
        Call(call["name"], call.get("arguments", call.get("parameters")), call.get("id")) for call in calls
    ]


def is_trained(turn: dict[str, Any], content: Any, untrained_mask: bool | None) -> bool:
    """`mask` means either of two things, so `untrained_mask` is the value that the user's turns have."""
    if "mask" in turn and untrained_mask is None:
        raise UnreadableError("the key 'mask' may mean trained or not trained; call it 'train'")
    verdicts = [is_true(turn[key]) for key in _TRAINS if key in turn]
    verdicts += [not is_true(turn[key]) for key in _MASKS if key in turn]
    verdicts += [is_true(turn["mask"]) != untrained_mask] if "mask" in turn else []
    for key, parts in (*((key, turn.get(key)) for key in _IN_PARTS), ("content", content)):
        flagged = [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
        own = {is_trained(part, None, untrained_mask) for part in flagged}
        if len(own) > 1 or (key in _IN_PARTS and own == {True} and not _covers(flagged, content)):
            raise UnreadableError(f"{key!r} trains only a part of a turn")
        verdicts += own
    return all(verdicts)


def _covers(details: list[dict[str, Any]], content: Any) -> bool:
    """axolotl trains only the characters that its details name, the last of each included."""
    named = sum(part.get("end_offset", -1) - part.get("begin_offset", 0) + 1 for part in details)
    return bool(named >= len(str(content).strip()))


def is_true(flag: Any) -> bool:
    return str(flag).strip().lower() not in ("false", "0", "0.0", "-1", "-1.0", "no")
