"""The ledger's totals, from which a manifest is made and by which it is checked."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from codetune.shards.ledger import tokens_of
from codetune.shards.manifest import SPLITS, UNKNOWN_LANGUAGE, Manifest

_AMOUNTS = ("documents", "characters", "source_bytes", "tokens")
_PIECES = ("", "pieces")  # The key in `amounts` for the pieces, which are counted over both splits.
# Settings, each with the change that it makes to documents. No document may have the change if the setting is off.
_CHANGES = {"spy": "spy", "fim_rate": "fim"}


@dataclass
class Tally:
    """The totals of some of the ledger's rows."""

    dropped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    licenses: Counter[str] = field(default_factory=Counter)
    languages: Counter[str] = field(default_factory=Counter)  # Tokens.
    amounts: Counter[tuple[str, str]] = field(default_factory=Counter)  # By split and the name of the amount.

    def count(self, ledger: pa.Table) -> None:
        """Add ledger rows, one for each document, to the totals. A dropped document counts only under its reason."""
        kept = ledger.filter(pc.is_null(ledger["dropped"]))
        self.dropped.update(_counts(ledger["dropped"].drop_null()))
        self.changed.update(_counts(pc.list_flatten(kept["changes"])))
        for licenses, count in _counts(pc.binary_join(kept["licenses"], ", ")).items():
            self.licenses[licenses or "not stated"] += count
        self._count_amounts(kept)

    def _count_amounts(self, kept: pa.Table) -> None:
        """Add the sizes of kept documents to `amounts`, and their tokens to `languages`."""
        self.amounts[_PIECES] += len(pc.list_flatten(kept["pieces"]))
        sizes = kept.select(["split", "language", "characters", "source_bytes"])
        sizes = sizes.append_column("tokens", [tokens_of(kept)])
        sizes = sizes.append_column("documents", pa.repeat(1, len(kept)))
        groups = sizes.group_by(["split", "language"], use_threads=False)
        for row in groups.aggregate([(name, "sum") for name in _AMOUNTS]).to_pylist():
            self.languages[row["language"] or UNKNOWN_LANGUAGE] += row["tokens_sum"]
            self.amounts.update({(row["split"], name): row[f"{name}_sum"] for name in _AMOUNTS})

    def add(self, other: "Tally") -> None:
        for name, counter in vars(self).items():
            counter.update(getattr(other, name))

    def contradicted(self, manifest: Manifest) -> str | None:
        """Return a field of `manifest` that the whole ledger shows to be wrong, if there is one."""
        settings = manifest.settings
        documents = manifest.documents
        rows = sum(split.rows for split in manifest.splits.values())
        has_one_piece_per_row = settings.get("packing") == "none" and not manifest.shares_pieces
        wrong = {
            "documents.dropped": Counter(documents.dropped) != self.dropped,
            "documents.changed": Counter(documents.changed) != self.changed,
            "documents.kept": documents.kept != sum(self.amounts[split, "documents"] for split in SPLITS),
            "languages": manifest.languages and Counter(manifest.languages) != self.languages,
            "settings.packing": has_one_piece_per_row and self.amounts[_PIECES] != rows,
            "settings.seq_length": settings.get("seq_length", manifest.seq_length) != manifest.seq_length,
        }
        for split in SPLITS:
            for name in _AMOUNTS:
                stated = getattr(manifest.splits[split], name)
                wrong[f"splits.{split}.{name}"] = stated != self.amounts[split, name]
        for name, change in _CHANGES.items():
            wrong[f"settings.{name}"] = self.changed[change] and not settings.get(name)
        return next((name for name, is_wrong in wrong.items() if is_wrong), None)


def _counts(values: Any) -> dict[str, int]:
    return {row["values"]: row["counts"] for row in pc.value_counts(values).to_pylist()}
