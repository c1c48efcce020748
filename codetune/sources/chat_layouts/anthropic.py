"""Anthropic's Messages, also as Bedrock and Vertex AI take them."""

from typing import Any

from codetune.sources.chat_layouts.parts import Call, Part, Result, Thought, function_tool, media


def read_part(part: dict[str, Any]) -> list[Part] | None:
    match part:
        case {"type": "thinking", "thinking": str(text)}:
            return [Thought(text)]
        case {"type": "redacted_thinking"}:
            return []
        case {"type": "tool_use", "name": name}:
            return [Call(name, part.get("input"), part.get("id"))]
        case {"type": "tool_result"}:
            return [Result(part.get("content"), part.get("tool_use_id"))]
        case {"type": "document"}:
            raise media("document")
    return None


def read_tools(tool: dict[str, Any]) -> list[dict[str, Any]] | None:
    return [function_tool(tool, tool["input_schema"])] if "input_schema" in tool else None
