"""One HTML page about a shard folder or a training run. It has no script, and needs no network."""

from pathlib import Path

from codetune.errors import UsageError
from codetune.files import write_text
from codetune.progress import OnProgress, ignore_progress
from codetune.report.runs import Run, is_run, read_run

__all__ = ["Run", "read_run", "write_report"]


def write_report(folder: str | Path, file: str | Path, on_progress: OnProgress = ignore_progress) -> None:
    """Write the page for a shard folder, its URL, or the --out of a run, finished or not."""
    # Late, so that `--help` need not wait for matplotlib.
    from codetune.report.pages import run_page, shards_page

    if Path(file).suffix.lower() not in (".html", ".htm"):
        raise UsageError(
            f"The report is a page, and {file} is not named like one. Pass a name such as report.html."
        )
    page = run_page(read_run(folder)) if is_run(folder) else shards_page(str(folder), on_progress)
    write_text(Path(file), page.encode(errors="backslashreplace").decode())
