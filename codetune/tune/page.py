"""The page of a verdict, and the table that the terminal shows too."""

from codetune.files import write_text
from codetune.report import plots, read_run
from codetune.report.pages import fill_page
from codetune.tune.results import TuneResult
from codetune.tune.verdict import points
from codetune.units import counted


def table_of(result: TuneResult) -> list[list[str]]:
    """Return a header, and a row for each cell."""
    rows = [["", "Saved", "Points gained", "Right", "Wait", "Exact lines", "Bits/byte"]]
    for cell in result.cells:
        saved, _, _ = cell.characters_saved
        exact, _, _ = cell.exact_match
        bits, _, _ = cell.bits_per_byte
        rows.append(
            [
                cell.name,
                f"{saved:.1%}",
                "" if cell.is_baseline else points(cell.gain),
                "" if cell.right is None else f"{cell.right:.0%}",
                "" if cell.wait is None else f"{cell.wait:.2f} s",
                f"{exact:.1%}",
                f"{bits:.2f}",
            ]
        )
    return rows


def caption_of(result: TuneResult) -> str:
    origin = "that the newest commits added" if result.plan.since else "that were held out"
    return (
        f"Characters saved and suggestions right, in typing {result.gaps:,} lines {origin} in "
        f"{counted(result.files, 'file')}. {result.gaps_for_choosing:,} other lines chose the settings. "
        "In brackets are 95% intervals."
    )


def write_page(result: TuneResult, title: str) -> None:
    assert result.page
    names = [cell.name for cell in result.cells]
    best = [cell == result.best for cell in result.cells]
    saved = [[100 * share for share in cell.characters_saved] for cell in result.cells]
    bits = [cell.bits_per_byte for cell in result.cells]
    charts = {
        "Characters saved": plots.bars_with_intervals("% of the lines; higher is better", names, saved, best),
        "Bits per byte": plots.bars_with_intervals("of the lines' text; lower is better", names, bits, best),
    }
    if result.run:
        losses = read_run(result.run).series("loss")
        charts["Loss in training"] = plots.curves("nats per token", {"training": losses})
    page = fill_page(
        title=title,
        subtitle=f"Completion with {result.plan.model}",
        command="tune",
        result=result,
        table=table_of(result),
        caption=caption_of(result),
        plots=charts,
    )
    write_text(result.page, page)
