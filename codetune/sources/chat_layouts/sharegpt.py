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

_TRUE_IF_TRAINED = (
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
_TRUE_IF_UNTRAINED = ("masked", "is_demo", "ignore")
_IN_PARTS = ("train_detail", "training_detail")
FLAGS = (*_TRUE_IF_TRAINED, *_TRUE_IF_UNTRAINED, *_IN_PARTS, "mask")

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_calls(text: Any) -> list[Part]:
    """Read the calls in a turn's text: JSON of one or a list, perhaps in tags, perhaps after a thought."""
    parts: list[Part] = []
    if isinstance(text, str) and (thought := _THOUGHT.match(text)):
        parts.append(Thought(thought[1].strip()))
        text = text[thought.end() :]
    is_tagged = isinstance(text, str) and text.lstrip().startswith("<tool_call>")
    for encoded in _TAGGED.findall(text) if is_tagged else [text]:
        decoded = parsed(encoded, "a call")
        for call in decoded if isinstance(decoded, list) else [decoded]:
            parts.append(Call(call["name"], call.get("arguments", call.get("parameters")), call.get("id")))
    return parts


def is_trained(turn: dict[str, Any], content: Any, untrained_mask: bool | None) -> bool:
    """Tell whether the flags on a turn and on its parts let it be trained. Refuse one that is trained in part.

    Datasets use the key `mask` in opposite senses. `untrained_mask` is the value that means untrained, if known.
    """
    if "mask" in turn and untrained_mask is None:
        raise UnreadableError("the key 'mask' may mean trained or not trained; call it 'train'")
    verdicts = [is_true(turn[key]) for key in _TRUE_IF_TRAINED if key in turn]
    verdicts += [not is_true(turn[key]) for key in _TRUE_IF_UNTRAINED if key in turn]
    if "mask" in turn:
        verdicts.append(is_true(turn["mask"]) != untrained_mask)
    for key in (*_IN_PARTS, "content"):
        parts = content if key == "content" else turn.get(key)
        if isinstance(parts, list):
            verdicts.append(_are_parts_trained(key, parts, content, untrained_mask))
    return all(verdicts)


def _are_parts_trained(key: str, parts: list[Any], content: Any, untrained_mask: bool | None) -> bool:
    """Tell whether the `parts` under a turn's `key` are trained, which is so if there are none.

    Refuse the turn if only some are, or if they are axolotl's trained ranges and miss some of its `content`.
    """
    flagged = [part for part in parts if isinstance(part, dict)]
    verdicts = {is_trained(part, None, untrained_mask) for part in flagged}
    leaves_text_out = key in _IN_PARTS and verdicts == {True} and not _covers(flagged, content)
    if len(verdicts) > 1 or leaves_text_out:
        raise UnreadableError(f"{key!r} trains only a part of a turn")
    return all(verdicts)


def _covers(details: list[dict[str, Any]], content: Any) -> bool:
    """Tell whether axolotl's ranges, whose ends are inclusive, hold as many characters as a content has."""
    spans = sorted((part.get("begin_offset", 0), part.get("end_offset", -1) + 1) for part in details)
    covered = 0
    reached = 0  # Ranges may overlap.
    for start, end in spans:
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return covered >= len(str(content).strip())


_NO = ("false", "f", "no", "n", "0", "0.0", "-1", "-1.0", "rejected", "failed", "dismissed")


def is_true(flag: Any) -> bool:
    return str(flag).strip().lower() not in _NO
