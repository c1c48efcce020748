"""The report's plots, as SVG that goes straight into the page. No user's text is drawn here."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from codetune.arrays import Array

_COLOURS = ("#2f6fde", "#e0762a")
_GREY = "#7b8494"  # Readable on the light page and on the dark one.
_MOST_POINTS = 1000
_TOO_MANY_FOR_DOTS = 30
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "codetune",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.18,
    "legend.frameon": False,
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"], _GREY
    ),
}


def lengths(counts: Array, edges: Array, seq_length: int) -> Markup:
    """Plot a histogram of the documents' lengths, with a line at the length of a row."""
    with _axes("tokens in a document", "documents") as axes:
        used = np.flatnonzero(counts)
        widths = np.diff(edges)[used] * 0.92  # Leaves a gap between the bars.
        axes.bar(edges[used], counts[used], widths, align="edge", color=_COLOURS[0])
        axes.axvline(seq_length, color=_COLOURS[1], linestyle="--", label="one row")
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(which="minor", labelbottom=False)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
        return _svg(axes)


def curves(unit: str, series: dict[str, list[tuple[int, float]]], from_zero: bool = False) -> Markup:
    """Plot each named series of (step, value). A long one is thinned by averaging neighbouring points."""
    with _axes("step", unit) as axes:
        for (name, points), colour in zip(series.items(), _COLOURS, strict=False):
            if points:
                parts = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
                steps, values = np.array([part.mean(axis=0) for part in parts]).T
                style = "o-" if len(points) < _TOO_MANY_FOR_DOTS else "-"
                axes.plot(steps, values, style, color=colour, label=name, markersize=4)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(bottom=0 if from_zero else None)
        if len(series) > 1:
            axes.legend()
        return _svg(axes)


def bars_with_intervals(
    unit: str, names: list[str], figures: Sequence[Sequence[float]], marked: list[bool]
) -> Markup:
    """Plot a bar with an interval for each name, from its (value, low, high). `marked` bars get another colour."""
    values, lows, highs = np.array(figures).T
    colours = [_COLOURS[1] if is_marked else _COLOURS[0] for is_marked in marked]
    with _axes(unit, "") as axes:
        errors = [values - lows, highs - values]
        axes.barh(names, values, height=0.6, xerr=errors, color=colours, ecolor=_GREY, capsize=4)
        axes.invert_yaxis()
        return _svg(axes)


@contextmanager
def _axes(across: str, up: str) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE):
        yield Figure((5.2, 2.9), layout="constrained").add_subplot(xlabel=across, ylabel=up)


def _svg(axes: Any) -> Markup:
    """Return the plot as an <svg> element, without the XML header that a file would have."""
    file = io.StringIO()
    no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    axes.figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)
    document = file.getvalue()
    return Markup(document[document.index("<svg") :])
