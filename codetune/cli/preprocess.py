"""`codetune preprocess`."""

import shlex

from codetune.cli.flags import Json, with_flags_of
from codetune.preprocess import PreprocessSettings, preprocess


@with_flags_of(PreprocessSettings)
def command(settings: PreprocessSettings, json: Json = False) -> None:
    """Filter a corpus, rewrite Python as SPy, tokenize it and pack it into a folder of shards."""
    from codetune.cli.summary import contents, spy_note
    from codetune.cli.terminal import print_facts, progress_bar

    with progress_bar() as show:
        manifest = preprocess(settings, show)
    if json:
        print(manifest.model_dump_json(indent=2))
        return
    print_facts(contents(manifest))
    if note := spy_note(manifest):
        print(f"\n{note}")
    print(f"\nNext: codetune train --shards {shlex.quote(str(settings.out))}")
