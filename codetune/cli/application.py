"""The list of commands, and how a failure reaches the user."""

import functools
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from codetune import __version__
from codetune.cli import evaluate, folders, generate, inspect, preprocess, serve, spy, train, tune
from codetune.cli.flags import GroupedCommand
from codetune.errors import CodetuneError, UsageError, first_line

_TEMPORARY = r"\.[0-9a-f]{8}\.partial$"  # The end of a name that `written_whole` made.

app = typer.Typer(
    help="Fine-tune a code model: with `tune` on a checkout, or with `preprocess` and `train` on a corpus.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("tune", cls=GroupedCommand, short_help="Tune a model on a checkout, and judge it.")(tune.command)
app.command("preprocess", cls=GroupedCommand, short_help="Turn a corpus into a folder of shards.")(
    preprocess.command
)
app.command("train", cls=GroupedCommand)(train.command)
app.command("generate", cls=GroupedCommand)(generate.command)
app.command("serve", cls=GroupedCommand, short_help="Let an editor ask a model.")(serve.command)
app.command("evaluate", cls=GroupedCommand, short_help="Compare models on some code or a benchmark.")(
    evaluate.command
)
app.command("inspect", cls=GroupedCommand)(inspect.command)
app.command("verify", cls=GroupedCommand)(folders.verify_command)
app.command("copy", cls=GroupedCommand)(folders.copy_command)
app.command("remove", cls=GroupedCommand)(folders.remove_command)
app.add_typer(spy.app, name="spy")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"codetune {__version__}")
        raise typer.Exit


@app.callback()
def _before_the_command(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. A failure becomes one line and an exit status, unless --debug is given."""
    debug = "--debug" in sys.argv
    _quiet_libraries(debug)
    # The deepspeed launcher puts --local_rank=N first, and sets LOCAL_RANK to the same.
    words = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]
    command = _built_command(has_own_options=not words or words[0].startswith("-"))
    try:
        command(words, "codetune")
    except Exception as error:
        if debug:
            raise
        from codetune.cli.terminal import say

        say(f"Error: {_explain(error)}", logging.ERROR)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _quiet_libraries(debug: bool) -> None:
    """Turn off other libraries' bars and, unless `debug`, their logs. They read these variables when imported."""
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if not debug:
        for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
            os.environ.setdefault(name, "error")
        for name in ("distributed", "distributed.client", "distributed.batched", "tornado.application"):
            logging.getLogger(name).disabled = True


@functools.cache
def _built_command(has_own_options: bool) -> Callable[[list[str], str], object]:
    """Return the `codetune` command, with its top-level options such as --version only if `has_own_options`.

    Checking their defaults would double the time of `train --help`.
    """
    command = typer.main.get_command(app)
    if not has_own_options:
        command.params = []
        command.add_help_option = False
    return command


def _explain(error: Exception) -> str:
    """Return the line that a user sees for an error, with a cure where one is known."""
    if isinstance(error, CodetuneError):
        return str(error)
    if isinstance(error, ConnectionError):
        return f"{first_line(error)}. Check the network, then run the same command again."
    if isinstance(error, OSError) and error.errno:
        place = f" at {re.sub(_TEMPORARY, '', str(error.filename))}" if error.filename else ""
        return f"{os.strerror(error.errno)}{place}. Mend that, then run the same command again."
    # A path that is not UTF-8 makes libraries fail in their own ways, so look for one before giving up.
    for path in [*sys.argv[1:], str(Path.cwd())]:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        if shown != path:
            return f"{shown} is not UTF-8, which the libraries that read and write it need. Rename it."
    return f"{type(error).__name__}: {first_line(error)}. Run again with --debug to see where it arose."
