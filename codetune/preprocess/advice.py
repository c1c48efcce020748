"""Warnings about a corpus that was read without fault, but is probably not what was meant."""

import logging
import math
import posixpath
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codetune.arrays import Array
from codetune.preprocess.dedup.known import KNOWN, NEAR_KNOWN
from codetune.preprocess.recipe import Recipe, Splitting
from codetune.shards.manifest import UNKNOWN_LANGUAGE, Removed
from codetune.sources.languages import DATA_AND_TRANSLATIONS
from codetune.sources.unit import Source
from codetune.units import listing

log = logging.getLogger(__name__)

FILTER_REASONS = ("long_line", "long_mean_line", "low_alphanumeric")

_MOST = 0.95  # The share of the conversations that a suggested row holds whole.
_ROW_STEP = 64


@dataclass
class CorpusStats:
    """Counts over some records of the map phase. Those of several parts can be added up."""

    # How many were kept, filtered, unnamed (kept, with no repository) and known (to a previous folder).
    documents: Counter[str] = field(default_factory=Counter)
    languages: Counter[str] = field(default_factory=Counter)  # Kept tokens.
    lengths: Counter[int] = field(default_factory=Counter)  # Conversations, by their whole length.
    opted_out_by: set[str] = field(default_factory=set)  # The hashes of the opt-outs that matched.
    removed: Removed = Removed()  # Hashes that identify the documents that opted out.

    def count(self, records: pa.Table, is_kept: Array) -> None:
        """Add records to the counts. `is_kept` tells for each of them whether it is in a split."""
        kept = records.filter(is_kept)
        reasons = records["dropped"].drop_null().to_pylist()
        self.documents.update(
            kept=len(kept),
            filtered=sum(reason in FILTER_REASONS for reason in reasons),
            unnamed=kept["repo"].null_count,
            known=reasons.count(KNOWN) + reasons.count(NEAR_KNOWN),
        )
        for row in kept.group_by("language").aggregate([("tokens", "sum")]).to_pylist():
            self.languages[row["language"] or UNKNOWN_LANGUAGE] += row["tokens_sum"]
        self.lengths.update(filter(None, records["whole_tokens"].to_pylist()))
        self.opted_out_by.update(pc.list_flatten(records["opted_out_by"]).unique().to_pylist())
        self.removed = self.removed.joined(
            Removed.of_names(records["forgotten_name"].drop_null().to_pylist())
        )

    def add(self, other: "CorpusStats") -> None:
        self.documents.update(other.documents)
        self.languages.update(other.languages)
        self.lengths.update(other.lengths)
        self.opted_out_by.update(other.opted_out_by)
        self.removed = self.removed.joined(other.removed)

    def length_for_most(self) -> int:
        """Return the shortest row, in steps of 64, that holds 95% of the conversations."""
        lengths, counts = np.array(sorted(self.lengths.items())).T
        needed = lengths[np.searchsorted(counts.cumsum(), _MOST * counts.sum())]
        return math.ceil(int(needed) / _ROW_STEP) * _ROW_STEP


def warn(stats: CorpusStats, recipe: Recipe) -> None:
    """Warn if the filters drop over a third, over 5% of the conversations exceed a row, or over a third is data."""
    filtered = stats.documents["filtered"]
    passed = stats.documents["kept"] + stats.documents["known"]  # The known ones passed in an earlier run.
    judged = filtered + passed
    if filtered > judged / 3:
        log.warning(
            f"The filters for code drop {filtered / judged:.0%} of the documents. "
            "If these are prose or data that you want, pass --filters none."
        )
    too_long = sum(count for length, count in stats.lengths.items() if length > recipe.packing.seq_length)
    if too_long > stats.lengths.total() / 20:
        log.warning(
            f"{too_long / stats.lengths.total():.0%} of the conversations are longer than a row of "
            f"{recipe.packing.seq_length:,} tokens. "
            f"--seq-length {stats.length_for_most()} would keep 95% of them whole."
        )
    data = Counter({name: count for name, count in stats.languages.items() if name in DATA_AND_TRANSLATIONS})
    has_conversations = bool(stats.lengths)
    is_much_data = data.total() > stats.languages.total() / 3
    if is_much_data and not recipe.curation.language and not has_conversations:
        names = [name for name, _ in data.most_common(3)]
        log.warning(
            f"{data.total() / stats.languages.total():.0%} of the tokens are data or translations "
            f"({', '.join(names)}). Choose your code with --language, or skip such files with --exclude."
        )


def warn_of_unread(sources: list[Source], last_read: tuple[str, str], amounts: Splitting) -> None:
    """Say what --max-tokens or --limit left unread, given the source and location of the last document."""
    source_name, location = last_read
    names = [source.description.name for source in sources]
    last_source = len(names) - 1 - names[::-1].index(source_name)  # The last source of that name.
    files = sources[last_source].code_files  # In reading order; empty for a source of records.
    unread = []
    if location in files:
        end = files.index(location) + 1
        if end == len(files) and last_source == len(sources) - 1:  # Nothing was left.
            return
        unread = _unread_folders(location, files[end:])
    unread += names[last_source + 1 :]

    log.warning(
        "%s ended the reading after %s, so what follows it is left out%s. --sample takes from all of a source.",
        "--max-tokens" if amounts.max_tokens else "--limit",
        location,
        f", with all of {listing(unread)}" if unread else "",
    )


def _unread_folders(last_read: str, unread: tuple[str, ...]) -> list[str]:
    """Return the outermost folders of which no file was read: after a/b/x.py, an unread a/c/d/y.py gives a/c/."""
    # Files are read folder by folder, so only those above the last one can have been read in part.
    folders: dict[str, None] = {}
    for name in unread:
        common = posixpath.commonpath([posixpath.dirname(last_read), posixpath.dirname(name)])
        outermost, slash, _ = name.removeprefix(f"{common}/").partition("/")
        if slash:
            folders[posixpath.join(common, outermost, "")] = None
    return list(folders)
