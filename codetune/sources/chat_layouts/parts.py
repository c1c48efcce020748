"""What a turn is made of, whichever layout it came in."""

import ast
import json
import re
from typing import Any, NamedTuple

import orjson


class UnreadableError(Exception):
    """The record must be dropped. `detail` names the role, part or key."""

    def __init__(self, detail: str, reason: str = "bad_conversation") -> None:
        super().__init__(detail)
        self.reason = reason


class Text(NamedTuple):
    text: str


class Thought(NamedTuple):
    text: str


class Call(NamedTuple):
    name: str
    arguments: Any
    id: str | None = None


class Result(NamedTuple):
    content: Any  # A text, a list of parts, or any JSON.
    id: str | None = None
    name: str | None = None


Part = Text | Thought | Call | Result


def media(kind: str) -> UnreadableError:
    return UnreadableError(f"it has {kind!r}, and only text can be trained", "media")


def function_tool(spec: dict[str, Any], parameters: Any) -> dict[str, Any]:
    """Return a tool as OpenAI defines one, which is what chat templates take."""
    function = {"name": spec["name"], "description": spec.get("description"), "parameters": parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def parsed(value: Any, name: str) -> Any:
    """Parse the cell `name` if it is text: JSON, or a list or array as pandas prints it. An empty cell gives None."""
    if not isinstance(value, str) or not value.strip():
        return value or None
    try:
        return orjson.loads(value)
    except ValueError:
        try:  # NumPy prints no commas between an array's items.
            return ast.literal_eval(re.sub(r"\}\r?\n +\{", "}, {", value.strip()))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise UnreadableError(f"{name!r} is neither JSON nor a Python literal") from None


def as_list(value: Any, name: str) -> list[Any]:
    value = parsed(value, name) or []
    if not isinstance(value, list | tuple):
        raise UnreadableError(f"{name!r} is not a list")
    return list(value)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
