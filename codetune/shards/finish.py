"""Completes a folder whose shards, ledger and tokenizer are written: adds up, then writes card and manifest."""

from collections import Counter
from typing import Any

from codetune.buckets import AnyPath
from codetune.files import sha256_of, write_text
from codetune.shards.card import CARD, data_card
from codetune.shards.manifest import (
    FORMAT_VERSION,
    SPLITS,
    Documents,
    Manifest,
    Shard,
    Split,
    fingerprint,
    write_manifest,
)
from codetune.shards.tally import Tally


def finish_folder(
    folder: AnyPath, shards: list[Shard], files: list[str], tally: Tally, **fields: Any
) -> Manifest:
    """Write the card (README.md) and then the manifest, which is returned.

    `files` are the paths of the ledger and the tokenizer, `tally` has the ledger's totals, and `fields` are the
    manifest's remaining fields.
    """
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
    members = [shard for shard in shards if shard.path.startswith(f"{name}/")]
    return Split(
        documents=tally.amounts[name, "documents"],
        rows=sum(shard.rows for shard in members),
        tokens=sum(shard.tokens for shard in members),
        characters=tally.amounts[name, "characters"],
        source_bytes=tally.amounts[name, "source_bytes"],
        shards=members,
    )


def _largest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
