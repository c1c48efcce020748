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
    with _axes("tokens in a document", "documents") as axes:
        used = np.flatnonzero(counts)
        axes.bar(edges[used], counts[used], np.diff(edges)[used] * 0.92, align="edge", color=_COLOURS[0])
        axes.axvline(seq_length, color=_COLOURS[1], linestyle="--", label="one row")
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(which="minor", labelbottom=False)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
        return _svg(axes)


def curves(unit: str, series: dict[str, list[tuple[int, float]]], from_zero: bool = False) -> Markup:
    """Plot series against steps. A long series is drawn as the means of its stretches."""
    with _axes("step", unit) as axes:
        for (name, points), colour in zip(series.items(), _COLOURS, strict=False):
            if points:
                parts = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
                steps, values = np.array([part.mean(axis=0) for part in parts]).T
                axes.plot(
                    steps, values, "o-" if len(points) < 30 else "-", color=colour, label=name, markersize=4
                )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(bottom=0 if from_zero else None)
        if len(series) > 1:
            axes.legend()
        return _svg(axes)


def bars_with_intervals(
    unit: str, names: list[str], figures: Sequence[Sequence[float]], marked: list[bool]
) -> Markup:
    """Plot a bar for each value, with its low and high ends. The marked ones stand out."""
    values, lows, highs = np.array(figures).T
    colours = [_COLOURS[1] if is_marked else _COLOURS[0] for is_marked in marked]
    with _axes(unit, "") as axes:
        axes.barh(
            names, values, 0.6, xerr=[values - lows, highs - values], color=colours, ecolor=_GREY, capsize=4
        )
        axes.invert_yaxis()
        return _svg(axes)


@contextmanager
def _axes(across: str, up: str) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE):
        yield Figure((5.2, 2.9), layout="constrained").add_subplot(xlabel=across, ylabel=up)


def _svg(axes: Any) -> Markup:
    file = io.StringIO()
    axes.figure.savefig(
        file, format="svg", transparent=True, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
    return Markup(file.getvalue()[file.getvalue().index("<svg") :])
