"""`codetune generate`."""

import dataclasses
import logging
from json import dumps

from codetune.cli.flags import Json, with_flags_of
from codetune.evaluate import GenerateSettings, generate


@with_flags_of(GenerateSettings)
def command(settings: GenerateSettings, json: Json = False) -> None:
    """Let a model finish some code or answer a request. SPy comes back as Python."""
    from codetune.cli.terminal import print_code, print_piece, say

    is_streamed = not (json or settings.raw)
    generation = generate(settings, print_piece) if is_streamed else generate(settings)
    if json:
        print(dumps(dataclasses.asdict(generation), indent=2))
        return
    if settings.raw:
        print_code(generation.raw)
    elif not generation.text.endswith("\n"):
        print()
    if generation.problem:
        say(f"Incomplete: {generation.problem}.", logging.WARNING)
