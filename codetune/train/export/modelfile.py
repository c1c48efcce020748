"""Ollama's Modelfile. Ollama runs no Jinja, so the chat template's fixed texts are found by running it here."""

import json
import re
from contextlib import suppress
from pathlib import Path

from codetune.files import read_json
from codetune.models.chat_template import RejectedError, render
from codetune.models.files import stops_in
from codetune.models.fim_formats import FimFormat, fim_format
from codetune.models.tokenizer import Tokenizer
from codetune.models.traits import ModelTraits

LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{"
    r"1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MARK = "codetune-turn-{}."
_SPY = "# This model reads and writes SPy, which Ollama does not translate. See README.md."
_NO_CHAT = "# The chat template could not be rewritten for Ollama. Send whole prompts with `raw`."


def needs_gguf(folder: Path, tokenizer: Tokenizer) -> bool:
    """Tell whether Ollama needs a GGUF. It imports any Llama's folder, but cuts text rightly only for Llama 3."""
    steps = (tokenizer.definition.get("pre_tokenizer") or {}).get("pretokenizers", [])
    patterns = [step["pattern"].get("Regex") for step in steps if step["type"] == "Split"]
    return read_json(folder / "config.json").get("model_type") != "llama" or patterns != [LLAMA_3_SPLIT]


def modelfile(folder: Path, tokenizer: Tokenizer, traits: ModelTraits, from_gguf: bool) -> str:
    """Return the Modelfile. Its template fills a gap if Ollama is given a suffix, and otherwise chats or completes."""
    chat = _chat(tokenizer) if traits.chat else None
    template = chat or "{{ .Prompt }}"
    if form := fim_format(tokenizer):
        template = "{{ if .Suffix }}" + _gap(form) + "{{ else }}" + template + "{{ end }}"
    stops = stops_in(read_json(folder / "generation_config.json"))
    stop_texts = [  # Only those that can stand between quotes on one line.
        text
        for text, number in tokenizer.ids.items()
        if number in stops and text.isprintable() and '"' not in text
    ]
    lines = []
    if traits.spy:
        lines.append(_SPY)
    if traits.chat and not chat:
        lines.append(_NO_CHAT)
    lines += [
        "FROM ./model.gguf" if from_gguf else "FROM .",
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{text}"' for text in stop_texts),
        "PARAMETER repeat_penalty 1",  # Ollama's own is 1.1, and code repeats its names.
    ]
    return "\n".join(lines) + "\n"


def _gap(form: FimFormat) -> str:
    prefix = _literal(form.prefix) + "{{ .Prompt }}"
    suffix = _literal(form.suffix) + "{{ .Suffix }}"
    return (suffix + prefix if form.suffix_first else prefix + suffix) + _literal(form.middle or "")


def _chat(tokenizer: Tokenizer) -> str | None:
    """Return the chat template in Go's syntax, from the fixed texts that it puts around the turns of sample chats.

    Return None if it rejects the samples, or if a longer chat gets other texts. Only alternating turns are tried,
    since Ollama joins consecutive turns of one role.
    """
    try:
        opening, before_answer, after_answer, asking = _between(tokenizer, "user", "assistant", "user")
        longer = _between(tokenizer, "user", "assistant", "user", "assistant", "user")
        if longer != [opening, *[before_answer, after_answer] * 2, asking]:
            return None
    except (RejectedError, ValueError):
        return None
    before_system, after_system = opening, "\n\n"  # For a template without a place for a system message.
    with suppress(RejectedError, ValueError):
        before_system, after_system, _ = _between(tokenizer, "system", "user")
    return (
        f"{{{{ if .System }}}}{_literal(before_system)}{{{{ .System }}}}{_literal(after_system)}"
        f"{{{{ else }}}}{_literal(opening)}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{_literal(before_answer)}{{{{ .Content }}}}{_literal(after_answer)}"
        f"{{{{ end }}}}{{{{ end }}}}{_literal(asking)}"
    )


def _between(tokenizer: Tokenizer, *roles: str) -> list[str]:
    """Render a chat of these roles. Return the texts before, between and after its turns, without Ollama's own BOS."""
    messages = [{"role": role, "content": _MARK.format(number)} for number, role in enumerate(roles)]
    parts = re.split(r"codetune-turn-(\d)\.", render(tokenizer, messages, asking=True))
    texts, turn_numbers = parts[::2], parts[1::2]
    if turn_numbers != [str(number) for number in range(len(roles))]:
        raise ValueError("A turn is missing or out of order.")
    bos = tokenizer.config.get("bos_token", "") if tokenizer.bos else ""
    return [texts[0].removeprefix(bos), *texts[1:]]


def _literal(text: str) -> str:
    """Return a text as a Go string, unless it can stand for itself."""
    is_plain = text.isprintable() and not re.search(r'["{}]', text)
    return text if is_plain else f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
