"""The whole of `codetune generate`."""

import sys
from dataclasses import replace

from transformers import set_seed

from codetune.errors import CodetuneError, UsageError
from codetune.evaluate.settings import GenerateSettings
from codetune.inference.generator import Generator
from codetune.inference.prompts import (
    chat_request,
    code_request,
    gap_request,
    read_answer,
    read_code,
    read_gap,
)
from codetune.inference.sampling import Generation
from codetune.models.files import find_model


def run(settings: GenerateSettings) -> Generation:
    prompt = _read_prompt(settings)
    generator = Generator(find_model(settings.model), settings.trust_remote_code)
    set_seed(settings.seed)
    if settings.spy and not generator.knows_spy:
        raise UsageError(f"{settings.model} has not learned SPy. Leave out --spy.")
    if settings.spy is not None:
        generator.traits = replace(
            generator.traits, spy=settings.spy, chat=generator.traits.chat and not settings.spy
        )
    if settings.suffix is not None:
        reply = generator.generate([gap_request(generator, prompt, settings.suffix)], settings)[0]
        return read_gap(generator, prompt, settings.suffix, reply)
    if generator.traits.chat if settings.chat is None else settings.chat:
        request = chat_request(generator, prompt, settings.system)
        return read_answer(generator, request, generator.generate([request], settings)[0])
    settings.refuse_idle("on a model that continues code")
    request = code_request(generator, prompt)
    return read_code(generator, request, generator.generate([request], settings)[0])


def _read_prompt(settings: GenerateSettings) -> str:
    if settings.prompt is not None:
        return settings.prompt
    if settings.prompt_file is None and sys.stdin.isatty():
        raise UsageError("There is no prompt. Pass --prompt or --prompt-file, or pipe one in.")
    try:
        if settings.prompt_file:
            return settings.prompt_file.read_text(encoding="utf-8-sig")
        return sys.stdin.read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise CodetuneError(
            f"{settings.prompt_file or 'The prompt'} is not UTF-8. Save it as that."
        ) from error
