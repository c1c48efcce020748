"""Notes and progress on stderr, results on stdout. Text from users' files never acts on the terminal."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import rich.console
import rich.progress
import rich.table

from codetune.progress import OnProgress, Progress
from codetune.units import duration_text, size_text

CARRY_ON = "Run the same command again to carry on."

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 30  # Where stderr is a log file, progress is a plain line now and then.

_stderr = rich.console.Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def harmless(text: str) -> str:
    """Escape the characters that would act on a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str, level: int = logging.INFO) -> None:
    _stderr.print(harmless(text), style={logging.WARNING: "yellow", logging.ERROR: "red"}.get(level))


def print_facts(facts: Iterable[tuple[str, object]]) -> None:
    facts = list(facts)
    width = max(len(name) for name, _ in facts)
    for name, value in facts:
        print(harmless(f"{name:<{width}}  {value}".replace("\n", "\\n").rstrip()))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print a table with its first column set to the left, and its figures to the right."""
    lines = [[harmless(cell).replace("\n", "\\n") for cell in line] for line in (header, *rows)]
    name_width, *figure_widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *figures in lines:
        print("  ".join([name.ljust(name_width), *map(str.rjust, figures, figure_widths)]))


def print_piece(text: str) -> None:
    """Print text exactly as it is into a pipe or a file, and harmlessly to a terminal."""
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_code(text: str) -> None:
    print_piece(text if text.endswith("\n") else f"{text}\n")


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage(), record.levelno)


def show_log() -> None:
    log = logging.getLogger("codetune")
    log.handlers = [_Say()]
    log.propagate = False
    log.setLevel(logging.INFO)


@contextmanager
def on_ctrl_c(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say(f"Stopped. {advice()}")
        raise


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """Yield a listener that shows progress on stderr: as a bar on a terminal, otherwise as an occasional line."""
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TextColumn(
            "{task.fields[status]}", markup=False, table_column=rich.table.Column(ratio=1)
        ),
        console=_stderr,
        transient=True,
        redirect_stdout=False,
        disable=not _stderr.is_terminal,
    )
    task = bar.add_task("", status="", visible=False)
    starts: dict[str, tuple[float, int]] = {}  # The time and the amount done at each phase's first report.
    last_line = time.monotonic()

    def show(progress: Progress) -> None:
        nonlocal last_line
        now = time.monotonic()
        since, done_before = starts.setdefault(progress.phase, (now, progress.done))
        seconds = max(now - since, 1e-9)  # No time has passed at the first report.
        status = _status(progress, rate=(progress.done - done_before) / seconds)
        bar.update(
            task, description=progress.phase, completed=progress.done, total=progress.total, status=status
        )
        bar.update(task, visible=True)
        if not _stderr.is_terminal and now - last_line > _SECONDS_BETWEEN_LINES:
            say(f"{progress.phase}: {status}")
            last_line = now

    with bar:
        yield show


def _status(progress: Progress, rate: float) -> str:
    """Return the text beside the bar: the share done, then speed and time left. `rate` is in units a second."""
    in_bytes = progress.unit == "bytes"
    whole = size_text(progress.total) if in_bytes else f"{progress.total:,} {progress.unit}"
    parts = [f"{progress.done / max(progress.total, 1):.0%} of {whole}"]
    if rate > 0:
        decimals = 2 if rate < 100 else 0
        speed = size_text(rate) if in_bytes else f"{rate:,.{decimals}f} {progress.unit}"
        parts += [f"{speed}/s", f"{duration_text((progress.total - progress.done) / rate)} left"]
    return ", ".join([*parts, progress.note] if progress.note else parts)
