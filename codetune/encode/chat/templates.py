"""Chat templates. Whatever --template names becomes Jinja, which travels with the tokenizer into the model."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from codetune.errors import CodetuneError, UsageError
from codetune.models.chat_template import RESERVED_VARIABLES

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")

_CHATML = """\
{%- if tools %}{{- '<|im_start|>system\\n<tools>' + tools | tojson + '</tools><|im_end|>\\n' }}{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + (call.function or call) | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"""

_FORMAT = """\
{%% for message in messages %%}
    {%%- if message.role == 'assistant' %%}{{- (message.content or '') + %(end)s + eos_token }}
    {%%- elif message.role not in ('system', 'user') %%}{{- raise_exception('This format has no place for tools.') }}
    {%%- else %%}
        {%%- if loop.first or loop.previtem.role != 'system' %%}{{- %(start)s }}{%%- endif %%}
        {{- message.content + ('\\n\\n' if message.role == 'system' else %(middle)s) }}
    {%%- endif %%}
{%%- endfor %%}"""


class Template(NamedTuple):
    name: str  # "tokenizer", "chatml", a file's name or a format string.
    jinja: str


def choose_template(asked: str | None, of_tokenizer: str | None, bos: str) -> Template:
    """Return the template that --template asks for, or else the tokenizer's, or else ChatML.

    `bos` is the text of the tokens that the tokenizer puts before any text. Our templates open with it.
    """
    opening = f"{{{{- {_literal(bos)} }}}}" if bos else ""
    if asked is None and of_tokenizer:
        return Template("tokenizer", of_tokenizer)
    if asked is None or asked.lower() == "chatml":
        return Template("chatml", opening + _CHATML)
    if re.search(r"\{\w+\}", asked):
        return Template(asked, opening + _from_format(asked.replace("\\n", "\n")))
    try:
        text = Path(asked).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--template {asked!r} is no readable UTF-8 file. Pass a Jinja file, chatml, "
            "or a format string with {prompt} and {response}."
        ) from error
    is_format = "{prompt}" in text and "{{" not in text
    return Template(Path(asked).name, opening + _from_format(text.removesuffix("\n")) if is_format else text)


def with_arguments(template: Template, pairs: tuple[str, ...]) -> Template:
    """Return the template with each KEY=VALUE of --template-arg as a default, so that later prompts have it too."""
    defaults = ""
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z]\w*", key) or key in RESERVED_VARIABLES:
            raise UsageError(f"--template-arg takes KEY=VALUE for an option of the template, not {pair!r}.")
        if not re.search(rf"\b{key}\b", template.jinja):
            raise UsageError(
                f"--template-arg {key} has no effect, since the template never reads it. Leave it out."
            )
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            value = text
        # Jinja reads Python's literals. The last pair wins, and the line break is trimmed with its tag.
        defaults = f"{{% if {key} is not defined %}}{{% set {key} = {value!r} %}}{{% endif %}}\n{defaults}"
    return template._replace(jinja=defaults + template.jinja)


def _from_format(text: str) -> str:
    """Turn a format string with {prompt} and {response} into Jinja."""
    parts = re.split(r"\{(\w+)\}", text)
    if parts[1::2] != ["prompt", "response"]:
        raise CodetuneError(
            f"The template {text!r} must have {{prompt}} once, then {{response}} once, and no other field."
        )
    start, middle, end = map(_literal, parts[::2])
    return _FORMAT % {"start": start, "middle": middle, "end": end}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
