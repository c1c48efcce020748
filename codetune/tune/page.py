"""The page of a verdict, and the table that the terminal shows too."""

from codetune.files import write_text
from codetune.report import plots, read_run
from codetune.report.pages import fill_page
from codetune.tune.results import TuneResult
from codetune.tune.verdict import points
from codetune.units import counted


def table_of(result: TuneResult) -> list[list[str]]:
    """Return a header, and a row for each cell."""
    rows = [["", "Exact match, %", "Points gained", "Bits per byte", "Bits saved, %"]]
    for name, cell in zip(_names(result), result.cells, strict=True):
        rows.append(
            [
                name,
                "{:.1f} ({:.1f} to {:.1f})".format(*(100 * share for share in cell.exact_match)),
                "" if cell.is_baseline else points(cell.exact_match_gain),
                "{:.2f} ({:.2f} to {:.2f})".format(*cell.bits_per_byte),
                "" if cell.is_baseline else points(cell.bits_saved),
            ]
        )
    return rows


def caption_of(result: TuneResult) -> str:
    files = counted(result.files, "file")
    origin = "that the newest commits added" if result.plan.held_out_by == "commit" else "that were held out"
    return f"{result.gaps} gaps in {files} {origin}. In brackets are 95% intervals."


def write_page(result: TuneResult, title: str) -> None:
    assert result.run and result.page
    names = _names(result)
    best = [cell == result.best for cell in result.cells]
    exact = [[100 * share for share in cell.exact_match] for cell in result.cells]
    bits = [cell.bits_per_byte for cell in result.cells]
    run = read_run(result.run)
    losses = {"training": run.series("loss"), "held out": run.series("eval_loss")}
    page = fill_page(
        title=title,
        subtitle=f"Tuning of {result.plan.model}",
        command="tune",
        result=result,
        table=table_of(result),
        caption=caption_of(result),
        plots={
            "Exact match": plots.bars_with_intervals("% of the gaps; higher is better", names, exact, best),
            "Bits per byte": plots.bars_with_intervals(
                "of the gaps' true text; lower is better", names, bits, best
            ),
            "Loss in training": plots.curves("nats per token", losses),
        },
    )
    write_text(result.page, page)


def _names(result: TuneResult) -> list[str]:
    has_suffixes = any(cell.sees_suffix for cell in result.cells)
    return [
        cell.name + (", no suffix" if has_suffixes and not cell.sees_suffix else "") for cell in result.cells
    ]
