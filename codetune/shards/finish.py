"""Completes a folder whose shards, ledger and tokenizer are written: adds up, then writes card and manifest."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from codetune.files import sha256_of, write_text
from codetune.shards.card import CARD, data_card
from codetune.shards.ledger import tokens_of
from codetune.shards.manifest import (
    FORMAT_VERSION,
    SPLITS,
    UNKNOWN_LANGUAGE,
    Documents,
    Manifest,
    Shard,
    Split,
    fingerprint,
    write_manifest,
)


@dataclass
class Tally:
    """The totals of some of the ledger's rows."""

    dropped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    licenses: Counter[str] = field(default_factory=Counter)
    languages: Counter[str] = field(default_factory=Counter)  # Tokens.
    amounts: Counter[tuple[str, str]] = field(default_factory=Counter)  # By split and the name of the amount.

    def count(self, ledger: pa.Table) -> None:
        kept = ledger.filter(pc.is_null(ledger["dropped"]))
        self.dropped.update(ledger["dropped"].drop_null().to_pylist())
        self.changed.update(pc.list_flatten(kept["changes"]).to_pylist())
        self.licenses.update(", ".join(names or ["not stated"]) for names in kept["licenses"].to_pylist())
        for language, tokens in zip(kept["language"].to_pylist(), tokens_of(kept).tolist(), strict=True):
            self.languages[language or UNKNOWN_LANGUAGE] += tokens
        for split, *sizes in zip(
            *kept.select(["split", "characters", "source_bytes"]).to_pydict().values(), strict=True
        ):
            self.amounts[split, "documents"] += 1
            self.amounts[split, "characters"] += sizes[0]
            self.amounts[split, "source_bytes"] += sizes[1]

    def add(self, other: "Tally") -> None:
        for name, counter in vars(self).items():
            counter.update(getattr(other, name))


def finish_folder(
    folder: Path, shards: list[Shard], files: list[str], tally: Tally, **fields: Any
) -> Manifest:
    """`fields` are those of the manifest that cannot be told from the files."""
    splits = {name: _split(name, shards, tally) for name in SPLITS}
    kept = sum(split.documents for split in splits.values())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        documents=Documents(
            read=kept + tally.dropped.total(),
            kept=kept,
            dropped=_largest_first(tally.dropped),
            changed=_largest_first(tally.changed),
        ),
        splits=splits,
        files={path: sha256_of(folder / path) for path in sorted(files)},
        fingerprint=fingerprint(fields["tokenizer"].sha256, splits),
        languages=_largest_first(tally.languages),
        **fields,
    )
    write_text(folder / CARD, data_card(manifest, tally.licenses))
    manifest = manifest.model_copy(update={"files": {CARD: sha256_of(folder / CARD), **manifest.files}})
    write_manifest(folder, manifest)
    return manifest


def _split(name: str, shards: list[Shard], tally: Tally) -> Split:
    own = [shard for shard in shards if shard.path.startswith(f"{name}/")]
    return Split(
        documents=tally.amounts[name, "documents"],
        rows=sum(shard.rows for shard in own),
        tokens=sum(shard.tokens for shard in own),
        characters=tally.amounts[name, "characters"],
        source_bytes=tally.amounts[name, "source_bytes"],
        shards=own,
    )


def _largest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
