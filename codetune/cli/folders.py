"""`codetune verify`, `copy` and `remove`."""

import dataclasses
import logging
from json import dumps
from typing import Annotated

import typer

from codetune.cli.flags import Json, with_flags_of
from codetune.errors import CodetuneError
from codetune.preprocess import RemoveSettings, remove
from codetune.shards import copy_folder, copy_model, verify_folder
from codetune.units import listing, size_text

log = logging.getLogger(__name__)

_REPOSITORIES_SHOWN = 10

Folder = Annotated[str, typer.Argument(help="A shard folder, or its URL.", metavar="DIR")]


@with_flags_of()
def verify_command(folder: Folder, json: Json = False) -> None:
    """Check every file of a shard folder against its manifest."""
    from codetune.cli.terminal import harmless, progress_bar

    with progress_bar() as show:
        problems = verify_folder(folder, show)
    if json:
        print(dumps({"whole": not problems, "problems": problems}, indent=2))
    else:
        print(harmless("\n".join(problems.values())) if problems else "Every file is whole.")
    if problems:
        raise CodetuneError(
            f"The folder is not whole: {len(problems):,} wrong, first {next(iter(problems))}."
        )


@with_flags_of()
def copy_command(
    source: Annotated[str, typer.Argument(help="A shard folder or a run, or its URL.", metavar="FROM")],
    target: Annotated[
        str,
        typer.Argument(
            help="A folder, s3://BUCKET/PATH, hf://datasets/OWNER/NAME, or for a run hf://OWNER/NAME.",
            metavar="TO",
        ),
    ],
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite/--no-overwrite", help="Replace other shards, or another model, there."),
    ] = False,
    public: Annotated[
        bool, typer.Option("--public", help="Upload even into a Hub repository that anyone can read.")
    ] = False,
) -> None:
    """Copy a shard folder or a run's model between disks, S3 and the Hub. Run it again to carry on."""
    from codetune.cli.terminal import CARRY_ON, harmless, on_ctrl_c, progress_bar
    from codetune.network import redact_url
    from codetune.shards.folder import ShardFolder
    from codetune.shards.transfer.models import find_run

    with progress_bar() as show, on_ctrl_c(lambda: CARRY_ON):
        if find_run(ShardFolder(source)):
            sizes = copy_model(source, target, overwrite=overwrite, public=public, on_progress=show)
            copied = f"a model of {len(sizes):,} files, {size_text(sum(sizes.values()))}"
        else:
            manifest = copy_folder(source, target, overwrite=overwrite, public=public, on_progress=show)
            files = len(manifest.listing) + 1  # The manifest does not list itself.
            copied = f"{files:,} files, {size_text(manifest.shard_bytes)} of shards"
    print(harmless(f"Copied to {redact_url(target)}: {copied}."))


@with_flags_of(RemoveSettings)
def remove_command(settings: RemoveSettings, folder: Folder, json: Json = False) -> None:
    """Write a shard folder again without some repositories or files."""
    from codetune.cli.terminal import print_facts, progress_bar

    with progress_bar() as show:
        removal = remove(folder, settings, show)
    shown = list(removal.copies.items())[:_REPOSITORIES_SHOWN]
    copies = ", ".join(f"{count:,} in {repo}" for repo, count in shown)
    if len(removal.copies) > _REPOSITORIES_SHOWN:
        copies += ", and more"
    if removal.unmatched:
        log.warning(
            f"No document matches {len(removal.unmatched):,} of the names: {listing(removal.unmatched)}."
        )
    if copies and not settings.with_copies:
        log.warning(f"Copies of their text stay in the shards: {copies}. --with-copies removes them too.")
    if json:
        print(dumps(dataclasses.asdict(removal), indent=2))
        return
    print_facts(
        [
            ("Removed from the ledger", f"{removal.documents:,} documents"),
            ("Removed from the shards", f"{removal.stored:,} documents, {removal.tokens:,} tokens"),
            *([("  of which copies", copies)] if copies and settings.with_copies else []),
            ("Fingerprint", removal.fingerprint),
        ]
    )
