"""`codetune spy encode`, `decode` and `stats`."""

import dataclasses
import importlib.util
import io
import sys
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from codetune.cli.flags import Debug, Json
from codetune.errors import CodetuneError
from codetune.preprocess import measure_savings
from codetune.preprocess.settings import DEFAULT_MODEL

app = typer.Typer(help="Convert between Python and SPy, and see what SPy saves.", no_args_is_help=True)

File = Annotated[Path | None, typer.Argument(help="The file to read. By default, or with -, standard input.")]
Out = Annotated[Path | None, typer.Option("--out", "-o", help="Write this file instead of standard output.")]


@app.command()
def encode(file: File = None, out: Out = None, debug: Debug = False) -> None:
    """Turn Python into SPy."""
    from codetune import spy

    with _errors_named(file):
        python = importlib.util.decode_source(_read(file))
        _write(spy.encode(python).encode(), out)


@app.command()
def decode(
    file: File = None,
    out: Out = None,
    lenient: Annotated[bool, typer.Option("--lenient", help="Give what there is of broken SPy.")] = False,
    debug: Debug = False,
) -> None:
    """Turn SPy into Python."""
    from codetune import spy
    from codetune.cli.terminal import say

    with _errors_named(file):
        text = _read(file).decode("utf-8-sig")
        decoded = spy.decode_leniently(text) if lenient else spy.Decoded(spy.decode(text), problem=None)
        # If the code declares an encoding, as in "# coding: latin-1", the file must be written in that one.
        encoding, _ = tokenize.detect_encoding(io.BytesIO(decoded.python.encode()).readline)
        _write(decoded.python.encode(encoding), out)
    if decoded.problem:
        say(f"Incomplete: {decoded.problem}.")


@app.command()
def stats(
    sources: Annotated[list[str], typer.Argument(help="Files, folders, globs or Hub datasets.")],
    tokenizer: Annotated[
        list[str], typer.Option("--tokenizer", "--model", help="A Hub id or folder. Repeat it for several.")
    ] = [DEFAULT_MODEL],  # noqa: B006 - typer copies it.
    limit: Annotated[int | None, typer.Option(help="Read at most this many documents.", min=1)] = None,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Count the tokens that SPy saves on your own code."""
    from codetune.cli.terminal import print_table, progress_bar

    with progress_bar() as show:
        savings = measure_savings(sources, tokenizer, limit=limit, on_progress=show)
    if json:
        print(dumps([dataclasses.asdict(saving) | {"saved": saving.saved} for saving in savings], indent=2))
        return
    print_table(
        ["Tokenizer", "Documents", "Python tokens", "SPy tokens", "Saved"],
        [
            [
                result.tokenizer,
                f"{result.documents:,}",
                f"{result.python_tokens:,}",
                f"{result.spy_tokens:,}",
                f"{result.saved:.1%}",
            ]
            for result in savings
        ],
    )


def _read(file: Path | None) -> bytes:
    return sys.stdin.buffer.read() if file in (None, Path("-")) else Path(str(file)).read_bytes()


def _write(data: bytes, out: Path | None) -> None:
    """Write to the file `out`, or else to standard output, where a terminal gets control characters escaped."""
    from codetune.cli.terminal import print_code
    from codetune.files import written_whole

    if out and out != Path("-"):
        with written_whole(out) as temporary:
            temporary.write_bytes(data)
    elif sys.stdout.isatty():
        print_code(data.decode(errors="replace"))
    else:
        sys.stdout.buffer.write(data)


@contextmanager
def _errors_named(file: Path | None) -> Iterator[None]:
    """Turn a failure to decode or convert the input into a CodetuneError that names the file."""
    try:
        yield
    except (UnicodeError, SyntaxError, LookupError) as error:
        raise CodetuneError(
            f"{file or 'The input'} has the wrong encoding ({error}). Save it as UTF-8."
        ) from error
    except ValueError as error:
        raise CodetuneError(f"{file or 'The input'}, {error}.") from error
