"""The whole of `codetune generate`."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pydantic
from transformers import set_seed

from codetune.completion.answers import answer
from codetune.completion.code import Code
from codetune.completion.prompts import Prompt, Prompter
from codetune.encode.chat.messages import Message
from codetune.errors import CodetuneError, UsageError, first_line
from codetune.evaluate.settings import GenerateSettings
from codetune.inference.generator import Generator
from codetune.inference.sampling import Generation
from codetune.inference.turns import Turn, messages_of
from codetune.models.files import find_model
from codetune.options import refuse_unused
from codetune.spy.window import NotPythonError, encode_window

_BYTE_ORDER_MARK = "\ufeff"


def run(settings: GenerateSettings, on_text: Callable[[str], object]) -> Generation:
    """Answer or continue the prompt. `on_text` gets the text as it comes, and for code the prompt and suffix too."""
    text = _read_prompt(settings)
    earlier = _read_messages(settings.messages) if settings.messages else []
    generator = Generator(find_model(settings.model), settings.trust_remote_code)
    set_seed(settings.seed)
    _override_spy(generator, settings)
    prompter = Prompter(generator)
    is_chat = _is_chat(settings, by_default=bool(earlier) or generator.traits.chat)
    if is_chat:
        prompt = _chat(prompter, settings.system, earlier, text)
        before = ""
    else:
        prompt = _code(prompter, text or "", settings)
        before = (text or "").removeprefix(_BYTE_ORDER_MARK)
    after = settings.suffix or ""
    # The prompt is echoed only with the first token, so that a refusal is printed without it.
    unsent = before

    def send(piece: str) -> None:
        nonlocal unsent
        on_text(unsent + piece)
        unsent = ""

    result = answer(
        prompter, generator, prompt, settings, (), lambda piece, _: send(piece) if piece else None
    )
    send(after)
    # --raw shows the prompt as the model saw it, except that of a gap.
    if is_chat:
        raw_prompt = generator.text_of(prompt.request.ids) + prompt.healed
    elif prompt.sees_suffix:
        raw_prompt = ""
    else:
        raw_prompt = prompt.window.spy if prompt.window else before
    limit = f"stopped after {result.tokens:,} tokens, by --max-new-tokens or the context"
    problem = limit if result.is_cut_short else result.fault
    return Generation(before + result.text + after, raw_prompt + result.raw, result.tokens, problem)


def _override_spy(generator: Generator, settings: GenerateSettings) -> None:
    """Let --spy or --no-spy decide whether the model gets SPy. With --spy it continues code, and does not converse."""
    if settings.spy and not generator.knows_spy:
        raise UsageError(f"{settings.model} has not learned SPy. Leave out --spy.")
    if settings.spy is not None:
        converses = generator.traits.chat and not settings.spy
        generator.traits = replace(generator.traits, spy=settings.spy, chat=converses)


def _is_chat(settings: GenerateSettings, by_default: bool) -> bool:
    if settings.suffix is not None:
        return False
    return by_default if settings.chat is None else settings.chat


def _chat(prompter: Prompter, system: str | None, earlier: list[Message], text: str | None) -> Prompt:
    messages = list(earlier)
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    if text is not None:
        messages.append({"role": "user", "content": text})
    if messages[-1]["role"] == "assistant":
        raise UsageError("The conversation ends with an answer. Add a request to it, or pass --prompt.")
    return prompter.chat(messages)


def _code(prompter: Prompter, text: str, settings: GenerateSettings) -> Prompt:
    """Return the prompt that continues code or fills a gap, and refuse what this model cannot do."""
    if settings.suffix is not None and not prompter.fills_gaps:
        raise CodetuneError(
            f"{prompter.generator.files.id} has no fill-in-the-middle tokens. Train it on shards made with --fim-rate."
        )
    refuse_unused(settings, "system", "messages", where="on a model that continues code")
    if prompter.generator.traits.spy and settings.suffix is None:
        try:
            encode_window(text)
        except NotPythonError as error:
            if error.is_prose:
                raise CodetuneError(
                    "The prompt is prose, and the model continues code. Put it in a comment, or pass --no-spy."
                ) from error
    return prompter.code(Code(text, settings.suffix), spy=settings.suffix is None)


def _read_messages(file: Path) -> list[Message]:
    """Read a conversation from a JSON list of turns, which may stand under the key "messages"."""
    try:
        content = json.loads(file.read_bytes())
        turns = content.get("messages") if isinstance(content, dict) else content
        adapter: pydantic.TypeAdapter[list[Turn]] = pydantic.TypeAdapter(pydantic.conlist(Turn, min_length=1))
        return messages_of(adapter.validate_python(turns))
    except ValueError as error:
        cause = first_line(error)
        if isinstance(error, pydantic.ValidationError):
            problem = error.errors()[0]
            turn_and_field = problem["loc"][:2]
            place = [f"turn {part + 1}" if isinstance(part, int) else part for part in turn_and_field]
            cause = ": ".join([*place, problem["msg"]])
        raise CodetuneError(
            f'{file} is no conversation ({cause}). Write it as [{{"role": "user", "content": "Hello"}}].'
        ) from error


def _read_prompt(settings: GenerateSettings) -> str | None:
    """Return the text of --prompt, --prompt-file or standard input, or None if only --messages is given."""
    if settings.prompt is not None or (settings.messages and not settings.prompt_file):
        return settings.prompt
    if settings.prompt_file is None and sys.stdin.isatty():
        raise UsageError("There is no prompt. Pass --prompt or --prompt-file, or pipe one in.")
    try:
        if settings.prompt_file:
            return settings.prompt_file.read_text(encoding="utf-8-sig")
        return sys.stdin.read().removeprefix(_BYTE_ORDER_MARK)
    except UnicodeError as error:
        raise CodetuneError(
            f"{settings.prompt_file or 'The prompt'} is not UTF-8. Save it as that."
        ) from error
