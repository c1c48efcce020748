"""Every use of transformers' internal modules in loading a tokenizer, and every change to a chat template."""

import re
from typing import Any

# Gemma 4's template goes on through all turns after it has found the one that it looks for, which takes quadratic time.
_FINISHED_SEARCHES = (
    (
        r"\{%- for j in range\(loop\.index0 - 1, -1, -1\) -%\}(?=\s*\{%- if not prev_nt\.found -%\})",
        "prev_nt.found",
    ),
    (
        r"\{%- for k in range\(loop\.index0 \+ 1, loop_messages \| length\) -%\}"
        r"(?=\s*\{%- if ns_tool_scan\.stopped -%\}\s*\{%- elif)",
        "ns_tool_scan.stopped",
    ),
)


def with_early_exits(jinja: str) -> str:
    """Return a template that renders the same text, and leaves its searches once they are finished."""
    for loop, is_finished in _FINISHED_SEARCHES:
        jinja = re.sub(loop, rf"\g<0>{{%- if {is_finished} -%}}{{%- break -%}}{{%- endif -%}}", jinja)
    return jinja


def render_jinja(messages: list[Any], **arguments: Any) -> str:
    """Render a chat template as `apply_chat_template` does, without importing torch."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return str(render_jinja_template([messages], **arguments)[0][0])


def converted_tekken(path: str) -> Any:
    """Return a transformers tokenizer for a file in Mistral's own format."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    return convert_tekken_tokenizer(path)
