"""Gathers what each page shows, and fills page.html with it. Jinja escapes every value."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2

from codetune.progress import OnProgress, Progress
from codetune.report import plots
from codetune.report.ledger_stats import COLUMNS, LENGTH_EDGES, LedgerStats
from codetune.report.runs import Run
from codetune.shards.examples import examples
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest
from codetune.shards.verify import check_file
from codetune.units import size_text

_BARS = 10
_SAMPLE_ROWS = 3


class Bar(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    share: float
    kind: str = ""  # The class that gives it another colour in page.html.


class _Chart(NamedTuple):
    unit: str
    series: dict[str, list[tuple[int, float]]]
    from_zero: bool = False


def shards_page(name: str, on_progress: OnProgress) -> str:
    """Return the HTML page about the shard folder at a path or a URL."""
    place = ShardFolder(name)
    manifest = place.manifest()
    stats = _ledger_stats(place, manifest, on_progress)
    documents = manifest.documents
    splits = manifest.splits
    tokens = manifest.tokens
    read = max(documents.read, 1)
    facts = [
        ("Tokens", f"{tokens:,}"),
        ("Documents kept", f"{documents.kept:,} of {documents.read:,}"),
        ("Row fill", f"{manifest.row_fill:.1%}"),
        ("Characters per token", f"{manifest.characters_per_token:.2f}"),
        ("On disk", size_text(manifest.shard_bytes)),
    ]
    fates = [Bar(name, split.documents, split.documents / read) for name, split in splits.items()]
    fates += [Bar(f"dropped: {reason}", n, n / read, "dropped") for reason, n in documents.dropped.items()]
    fates += [Bar(f"changed: {step}", n, n / read, "changed") for step, n in documents.changed.items()]
    bars = {
        f"Tokens by {title.lower()}": _largest(counts, tokens) for title, counts in stats.tokens_by.items()
    }
    bars |= _savings_bars(manifest)
    sampled = examples(place, manifest, step=max(math.ceil(splits["train"].rows / _SAMPLE_ROWS), 1))
    return fill_page(
        title=place.label,
        subtitle=f"Packed {manifest.kind} for {manifest.model.id}, in rows of {manifest.seq_length:,} tokens",
        facts=facts,
        fates=fates,
        plots={"Lengths": plots.lengths(stats.lengths, LENGTH_EDGES, manifest.seq_length)},
        bars=bars,
        rows={row: list(pieces) for row, pieces in itertools.groupby(sampled, lambda example: example.row)},
        sources=manifest.sources,
        settings={"fingerprint": manifest.fingerprint, "parent": manifest.parent, **manifest.settings},
    )


def _ledger_stats(place: ShardFolder, manifest: Manifest, on_progress: OnProgress) -> LedgerStats:
    stats = LedgerStats()
    for done, path in enumerate(manifest.ledger_files):
        on_progress(Progress("Reading the ledger", done, len(manifest.ledger_files), "files"))
        folder = local_files(place, manifest, [path])
        check_file(folder, path, manifest.files[path])
        stats.count(read_ledger(folder, path, COLUMNS))
    return stats


def _savings_bars(manifest: Manifest) -> dict[str, list[Bar]]:
    """Return the bars that show what SPy and idioms saved, under their title, or nothing if neither was used."""
    savings = manifest.savings
    used = {"SPy": manifest.holds_spy, "idioms": manifest.settings.get("idioms")}
    rewritings = " and ".join(name for name, is_used in used.items() if is_used)
    if not (savings and savings.plain_tokens and rewritings):
        return {}
    plain = Bar("as Python", savings.plain_tokens, share=1, kind="changed")
    stored = Bar("as stored", savings.stored_tokens, share=1 - savings.share)
    return {f"{rewritings} saved {savings.share:.1%} of the tokens in a sample": [plain, stored]}


def run_page(run: Run) -> str:
    losses = {"training": run.series("loss"), "validation": run.series("eval_loss")}
    charts = {
        "Loss": _Chart("nats per token", losses),
        "Validation": _Chart("bits per source byte", {"": run.series("eval_bits_per_byte")}),
        "Learning rate": _Chart("rate", {"": run.series("learning_rate")}, from_zero=True),
        "Speed": _Chart("tokens per second", {"": run.series("tokens_per_second")}, from_zero=True),
    }
    return fill_page(
        title=run.name,
        subtitle=f"Training of {run.settings['model']}" if "model" in run.settings else "A training run",
        facts=run.facts(),
        plots={title: plots.curves(*chart) for title, chart in charts.items() if any(chart.series.values())},
        settings=run.settings,
    )


def _largest(counts: Mapping[str, int], total: int) -> list[Bar]:
    """Return a bar for each of the largest counts, and one for all the others."""
    largest = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_BARS]
    bars = [Bar(name, count, count / max(total, 1)) for name, count in largest]
    rest = total - sum(count for _, count in largest)
    return [*bars, Bar("all others", rest, rest / total, "changed")] if rest > 0 else bars


def fill_page(**values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    return pages.get_template("page.html").render(values)
