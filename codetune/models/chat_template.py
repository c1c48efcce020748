"""Runs a tokenizer's chat template."""

import functools
import json
import re
from datetime import datetime
from typing import Any

from codetune.errors import first_line
from codetune.models import compat
from codetune.models.tokenizer import Json, Tokenizer

TODAY = datetime(2025, 1, 1)  # What a template gets for the date, so that the clock changes no shard.
# codetune gives these to a template, so neither a flag nor a record may.
RESERVED_VARIABLES = (
    *("messages", "tools", "bos_token", "eos_token"),
    # These are the renderer's own arguments.
    *(
        "conversations",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "return_assistant_tokens_mask",
    ),
)


class RejectedError(Exception):
    """The template raised an error on this conversation, as many do when the roles do not alternate."""


def render(
    tokenizer: Tokenizer,
    messages: list[Json],
    tools: list[Any] | None = None,
    variables: Json | None = None,
    *,
    asking: bool = False,
) -> str:
    """Render as `apply_chat_template` does, in its sandbox. `asking` appends the text that opens the next answer."""
    tokens: dict[str, Any] = {name: text for name, text in tokenizer.config.items() if isinstance(text, str)}
    try:
        return compat.render_jinja(
            messages,
            tools=tools,
            chat_template=_prepared(str(tokenizer.chat_template)),
            add_generation_prompt=asking,
            strftime_now="",  # `_prepared` replaces the usual calls. Any other fails, rather than read the clock.
            **tokens | (variables or {}),
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise RejectedError(first_line(error)) from error


@functools.lru_cache(4)
def _prepared(jinja: str) -> str:
    """Return the template with TODAY written in for each `strftime_now("...")`, and with its slow loops cut short."""
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
        lambda found: json.dumps(TODAY.strftime(found[2]), ensure_ascii=False),
        compat.with_early_exits(jinja),
    )
