"""Amazon Bedrock's Converse."""

from typing import Any

from codetune.sources.chat_layouts.parts import (
    Call,
    Part,
    Result,
    Text,
    Thought,
    function_tool,
    json_text,
    media,
    parsed,
)


def read_part(part: dict[str, Any]) -> list[Part] | None:
    match part:
        case {"toolUse": {"name": name} as call}:
            return [Call(name, call.get("input"), call.get("toolUseId"))]
        case {"toolResult": dict(result)}:
            return [Result(result.get("content"), result.get("toolUseId"))]
        case {"json": value}:
            return [Text(json_text(value))]
        case {"reasoningContent": {"reasoningText": {"text": text}}}:
            return [Thought(text)]
        case {"guardContent": {"text": {"text": text}}}:
            return [Text(text)]
        case {"reasoningContent": _} | {"cachePoint": _}:
            return []
    if kinds := part.keys() & {"image", "video", "audio", "document"}:
        raise media(min(kinds))
    return None


def read_tools(tool: dict[str, Any]) -> list[dict[str, Any]] | None:
    match tool:
        case {"toolSpec": spec}:
            return [function_tool(spec, parsed(spec.get("inputSchema", {}).get("json"), "inputSchema"))]
        case {"cachePoint": _}:
            return []
    return None
