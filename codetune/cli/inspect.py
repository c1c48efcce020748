"""`codetune inspect`."""

import itertools
import os
import sys
from contextlib import suppress
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from codetune.cli.flags import Json, with_flags_of
from codetune.errors import CodetuneError, UsageError
from codetune.report import read_run, write_report
from codetune.report.runs import is_run
from codetune.shards import inspect_folder, read_examples
from codetune.units import counted

if TYPE_CHECKING:
    from codetune.shards.examples import Example
    from codetune.shards.manifest import Manifest

_FILES_SHOWN = 30
_GREEN = "\x1b[32m"
_RESET = "\x1b[0m"


@with_flags_of()
def command(
    folder: Annotated[str, typer.Argument(help="A shard folder, its URL, or a training run.", metavar="DIR")],
    show: Annotated[
        int | None, typer.Option(help="Print this many examples, with what is trained.", min=1)
    ] = None,
    files: Annotated[
        bool,
        typer.Option("--files/--no-files", help="List every file that was dropped or held out, and why."),
    ] = False,
    html: Annotated[Path | None, typer.Option(help="Write a report as one page.", metavar="FILE")] = None,
    color: Annotated[
        bool | None, typer.Option("--color/--no-color", help="By default, on a terminal.")
    ] = None,
    json: Json = False,
) -> None:
    """Show what a shard folder holds, or how a run went."""
    from codetune.cli.terminal import print_facts, progress_bar, say

    if color is not None and (json or not show):
        raise UsageError("--color has no effect without --show, or with --json. Leave it out.")
    if show and files:
        raise UsageError("--show and --files exclude each other. Pass one of them.")
    if (show or files) and is_run(folder):
        asked = "--show" if show else "--files"
        raise UsageError(f"{folder} is a training run, and {asked} prints shards. Name the run's --shards.")
    if html:
        with progress_bar() as on_progress:
            write_report(folder, html, on_progress)
        say(f"Wrote {html}.")
    if is_run(folder):
        run = read_run(folder)
        if json:
            print(dumps(vars(run), indent=2))
        else:
            print_facts(run.facts())
    elif files:
        _print_files(folder, as_json=json)
    elif show and json:
        print(dumps([_as_json(example) for example in read_examples(folder, show)], indent=2))
    elif show:
        _print_examples(read_examples(folder, show), color)
    elif json:
        print(inspect_folder(folder).model_dump_json(indent=2))
    else:
        _print_summary(folder)


def _print_summary(folder: str) -> None:
    from codetune.cli.summary import contents, origins
    from codetune.cli.terminal import harmless, print_facts

    manifest = inspect_folder(folder)
    settings = [(f"  {name}", value) for name, value in manifest.settings.items() if value not in (None, [])]
    print_facts([*origins(manifest), *contents(manifest), ("Settings", ""), *settings])
    if manifest.choices:
        print("", *map(harmless, manifest.choices.values()), sep="\n")
    _print_first_files(folder, manifest)


def _as_json(example: "Example") -> dict[str, object]:
    spans = [{"text": text, "trained": is_trained} for text, is_trained in example.spans()]
    return {"row": example.row, "spans": spans}


def _print_files(folder: str, as_json: bool) -> None:
    from codetune.shards.folder import ShardFolder
    from codetune.shards.listing import untrained_documents

    place = ShardFolder(folder)
    for document in untrained_documents(place, place.manifest()):
        print(dumps(document) if as_json else _file_line(document))


def _print_first_files(folder: str, manifest: "Manifest") -> None:
    """Print how many documents are not trained on. If the folder is local, list the first few of them too."""
    from codetune.shards.folder import ShardFolder
    from codetune.shards.listing import untrained_documents

    place = ShardFolder(folder)
    count = manifest.documents.read - manifest.splits["train"].documents
    if not count:
        return
    shown = []
    if place.folder:
        with suppress(CodetuneError):  # A damaged list is left out here. --files reports the damage.
            shown = list(itertools.islice(untrained_documents(place, manifest), _FILES_SHOWN))
    print(
        f"\nNot trained on: {counted(count, 'document')}.",
        "--files lists them all." if count > len(shown) else "",
    )
    for document in shown:
        print(f"  {_file_line(document)}")


def _file_line(document: dict[str, str | None]) -> str:
    """Return why a document is not trained on, and its name.

    `location` is where it was read, and `path` its place in its repository. If one ends with the other, the longer
    is the name. Otherwise both are shown.
    """
    from codetune.cli.terminal import harmless

    location = document["location"] or ""
    path = document["path"]
    if path and path.endswith(location):
        name = path
    elif path and not location.endswith(path):
        full_path = f"{document['repo']}/{path}" if document["repo"] else path
        name = f"{full_path} ({location})"
    else:
        name = location
    return harmless(f"{document['reason']:<18} {name}".replace("\n", "\\n").rstrip())


def _print_examples(examples: "list[Example]", color: bool | None) -> None:
    """Print examples, with the trained text green if `color` and else in brackets. None means green on a terminal."""
    from codetune.cli.terminal import harmless

    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    start, end = (_GREEN, _RESET) if color else ("⟦", "⟧")
    print(f"Tokens that are {start}trained{end} are marked. The others are only read.")
    if any(example.spelled for example in examples):
        print("A control token that is stored as plain text is shown in its parts, with · between them.")
    for number, example in enumerate(examples, 1):
        spelled = set(example.spelled)
        tokens = [f"·{text}" if index in spelled else text for index, text in enumerate(example.tokens)]
        counts = f"{len(example.tokens):,} tokens, {sum(example.trained):,} trained"
        print(f"\n--- Example {number}, in row {example.row}: {counts} ---")
        for text, is_trained in replace(example, tokens=tokens).spans():
            print(start + harmless(text) + end if is_trained else harmless(text), end="")
        print()
