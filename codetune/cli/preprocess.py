"""`codetune preprocess`."""

import dataclasses
import shlex
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from codetune.cli.flags import Json, with_flags_of
from codetune.options import MOST_USED
from codetune.preprocess import Forecast, NothingNewError, PreprocessSettings, forecast, preprocess
from codetune.units import duration_text, size_text

DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run/--no-dry-run", help="Judge from a sample, and write nothing.", rich_help_panel=MOST_USED
    ),
]


@with_flags_of(PreprocessSettings)
def command(settings: PreprocessSettings, dry_run: DryRun = False, json: Json = False) -> None:
    """Filter a corpus, tokenize it and pack it into a folder of shards. Python becomes SPy where that pays."""
    from codetune.cli.summary import contents, rewriting_note
    from codetune.cli.terminal import CARRY_ON, harmless, on_ctrl_c, print_facts, progress_bar
    from codetune.preprocess.savings import saving_in_folder
    from codetune.shards.shares import outsize_shares

    if dry_run:
        with progress_bar() as show:
            expected = forecast(settings, show)
        if json:
            print(dumps(dataclasses.asdict(expected), indent=2))
        else:
            print_facts(_facts(expected))
            print("", *expected.choices.values(), sep="\n")
        return
    try:
        with progress_bar() as show, on_ctrl_c(lambda: CARRY_ON):
            manifest = preprocess(settings, show)
    except NothingNewError as outcome:
        print(dumps(None) if json else harmless(str(outcome)))
        return
    if json:
        print(manifest.model_dump_json(indent=2))
        return
    local_out = settings.out if isinstance(settings.out, Path) else None
    outsize = outsize_shares(local_out, manifest) if local_out else {}
    shares = ", ".join(f"{name} {share:.0%}" for name, share in outsize.items())
    facts = contents(manifest)
    if shares:
        facts.append(("Large shares of the tokens", shares))
    print_facts(facts)
    if note := rewriting_note(manifest):
        print(f"\n{note}")
    spy_is_off_automatically = "spy" in manifest.choices and not manifest.holds_spy
    if local_out and spy_is_off_automatically and (saving := saving_in_folder(local_out)):
        print(
            f"\n--spy would save about {saving.saved:.1%} of the Python's tokens, but takes a long run to learn."
        )
    folder = shlex.quote(str(settings.out))
    print(f"\nWhat was dropped or held out: codetune inspect {folder} --files")
    print(f"Next: codetune train --shards {folder}")


def _facts(expected: Forecast) -> list[tuple[str, object]]:
    from codetune.cli.summary import by_language

    unread = [("Left unread", f"about {1 - expected.share_read:.0%} of the source, at its end")]
    return [
        ("Sampled", f"{expected.sampled:,} documents. The whole source may have more duplicates."),
        *(unread if expected.share_read < 1 else []),
        ("Documents", f"about {expected.documents:,}"),
        *((f"  dropped: {reason}", f"about {count:,}") for reason, count in expected.dropped.items()),
        ("Tokens", f"about {expected.tokens:,}"),
        *by_language(expected.languages),
        ("Disk", f"about {size_text(expected.disk)} at the peak"),
        ("Time", f"about {duration_text(expected.seconds)} with --workers {expected.workers}"),
    ]
