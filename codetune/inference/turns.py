"""A conversation to answer, in OpenAI's layout."""

from typing import Literal

import pydantic

from codetune.encode.chat.messages import Message


class Part(pydantic.BaseModel):
    type: Literal["text"]
    text: str


class Turn(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


def messages_of(turns: list[Turn]) -> list[Message]:
    messages: list[Message] = []
    for turn in turns:
        role = "system" if turn.role == "developer" else turn.role
        content = turn.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        messages.append({"role": role, "content": text})
    return messages
