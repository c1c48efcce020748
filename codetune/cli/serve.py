"""`codetune serve`."""

from contextlib import suppress

from codetune.cli.flags import with_flags_of
from codetune.serve import ServeSettings, serve


@with_flags_of(ServeSettings)
def command(settings: ServeSettings) -> None:
    """Answer editors over OpenAI's and llama.cpp's protocols, in Python whatever the model writes."""
    with suppress(KeyboardInterrupt):
        serve(settings)
