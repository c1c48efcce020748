"""OpenAI's Chat Completions and Responses, which TRL and axolotl follow too."""

from typing import Any

from codetune.sources.chat_layouts.parts import (
    Call,
    Part,
    Result,
    Text,
    Thought,
    function_tool,
    media,
)
from codetune.sources.chat_layouts.sharegpt import read_calls

_MEDIA = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "input_audio",
    "audio_url",
    "file",
    "input_file",
    "video",
    "video_url",
)


def read_part(part: dict[str, Any]) -> list[Part] | None:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": text} | {"type": "text", "value": text}:
            return [Text(text)]
        case {"type": "refusal", "refusal": text}:
            return [Text(text)]
        case {"type": "reasoning"}:
            # Responses has a list of texts, in full or as a summary. Other layouts have a single one.
            single = {"text": part.get("text") or part.get("value", "")}
            texts = part.get("content") or part.get("summary") or [single]
            return [Thought("\n\n".join(item["text"] for item in texts))]
        case {"type": "tool_call", "value": calls}:  # LlamaFactory's, with the call as JSON.
            return read_calls(calls)
        case {"type": "function_call", "name": name}:
            return [Call(name, part.get("arguments"), part.get("call_id"))]
        case {"type": "custom_tool_call", "name": name, "input": text} | {
            "type": "custom",
            "custom": {"name": name, "input": text},
        }:
            return [Call(name, {"input": text}, part.get("call_id") or part.get("id"))]
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            return [Result(output, part.get("call_id"))]
        case {"function": {"name": name} as function}:
            return [Call(name, function.get("arguments"), part.get("id"))]
        case {"type": kind} if kind in _MEDIA:
            raise media(kind)
    return None


def read_tools(tool: dict[str, Any]) -> list[dict[str, Any]] | None:
    match tool:
        case {"function": {"name": _} as function}:
            # The usual keys come first, in their usual order, and any others are kept after them.
            ordered = function_tool(function, function.get("parameters"))
            return [ordered | {"function": ordered["function"] | function}]
        # The layout of Responses, and of the older `functions`.
        case {"name": _} if tool.get("type", "function") == "function":
            return read_tools({"function": {key: value for key, value in tool.items() if key != "type"}})
    return None
