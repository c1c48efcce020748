"""Gemini's `contents`, with keys in camelCase as over REST, or in snake_case as in its Python SDK."""

import re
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
)


def read_part(part: dict[str, Any]) -> list[Part] | None:
    match _in_snake_case(part):
        case {"function_call": {"name": name} as call}:
            return [Call(name, call.get("args"), call.get("id"))]
        case {"function_response": {"name": name, "response": response} as result}:
            # Its documentation calls `output` the function's output, and otherwise the whole object.
            is_wrapped = isinstance(response, dict) and response.keys() == {"output"}
            output = response["output"] if is_wrapped else response
            return [Result(output if isinstance(output, str) else json_text(output), result.get("id"), name)]
        case {"inline_data": _} | {"file_data": _}:
            raise media(next(key for key in part if "ata" in key))  # As spelled: `_data` or `Data`.
        case {"text": text} if "type" not in part:
            return [Thought(text) if part.get("thought") else Text(text)]
        case {"thought_signature": _} if len(part) == 1:
            return []
    return None


def read_tools(tool: dict[str, Any]) -> list[dict[str, Any]] | None:
    declared = _in_snake_case(tool).get("function_declarations")
    if declared is None:
        return None
    specs = map(_in_snake_case, declared)
    return [
        function_tool(spec, spec.get("parameters_json_schema") or _schema(spec.get("parameters")))
        for spec in specs
    ]


def _in_snake_case(record: dict[str, Any]) -> dict[str, Any]:
    return {
        re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", key): value for key, value in record.items()
    }


def _schema(value: Any) -> Any:
    """Return a JSON Schema with its types in lower case, where Gemini spells them in capitals."""
    if isinstance(value, dict):
        return {
            key: item.lower() if key == "type" and isinstance(item, str) else _schema(item)
            for key, item in value.items()
        }
    return list(map(_schema, value)) if isinstance(value, list) else value
