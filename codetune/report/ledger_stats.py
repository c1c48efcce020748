"""Adds up a ledger for the report, one file at a time."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codetune.arrays import Array
from codetune.shards.ledger import tokens_of

LENGTH_EDGES = 2 ** np.arange(0, 28, 0.5)
COLUMNS = ["repo", "licenses", "language", "dropped", "pieces"]

_MOST_NAMES = 200_000  # Beyond this many repositories the smallest are forgotten, and count as "others".


@dataclass
class LedgerStats:
    """The kept documents' lengths as a histogram, and their tokens by repository, language and licence."""

    lengths: Array = field(default_factory=lambda: np.zeros(len(LENGTH_EDGES) - 1, np.int64))
    tokens_by: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def count(self, ledger: pa.Table) -> None:
        """Add the kept documents among some ledger rows. A tally with too many names keeps only its largest."""
        kept = ledger.filter(pc.is_null(ledger["dropped"])).combine_chunks()
        tokens = tokens_of(kept)
        histogram, _ = np.histogram(tokens, LENGTH_EDGES)
        self.lengths += histogram
        columns = {
            "Repository": kept["repo"],
            "Language": kept["language"],
            "Licence": pc.binary_join(kept["licenses"], ", "),
        }
        for title, column in columns.items():
            counts = self.tokens_by[title]
            for name, count in zip(column.to_pylist(), tokens.tolist(), strict=True):
                counts[name or "not stated"] += count
            if len(counts) > _MOST_NAMES:
                self.tokens_by[title] = Counter(dict(counts.most_common(_MOST_NAMES // 2)))
