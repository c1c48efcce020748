"""A shard folder's manifest, in a few lines."""

import textwrap

from codetune.shards.manifest import Manifest
from codetune.units import size_text


def contents(manifest: Manifest) -> list[tuple[str, object]]:
    documents, splits = manifest.documents, manifest.splits
    tokens = sum(split.tokens for split in splits.values())
    characters = sum(split.characters for split in splits.values())
    return [
        ("Documents read", f"{documents.read:,}"),
        ("  kept", f"{documents.kept:,}"),
        *((f"    changed: {name}", f"{count:,}") for name, count in documents.changed.items()),
        *((f"  dropped: {name}", f"{count:,}") for name, count in documents.dropped.items()),
        *(
            (
                name.capitalize(),
                f"{split.tokens:,} tokens in {split.rows:,} rows, from {split.documents:,} documents",
            )
            for name, split in splits.items()
        ),
        ("Characters per token", f"{characters / max(tokens, 1):.2f}"),
        ("Row fill", f"{manifest.row_fill:.1%} of {manifest.seq_length:,} tokens"),
        ("Shards", f"{len(manifest.shards):,}, {size_text(sum(shard.bytes for shard in manifest.shards))}"),
    ]


def spy_note(manifest: Manifest) -> str | None:
    if not manifest.documents.changed.get("spy") or not manifest.savings:
        return None
    saved = 1 - manifest.savings.stored_tokens / max(manifest.savings.plain_tokens, 1)
    note = (
        f"Python is stored as SPy, which saved {saved:.1%} of the tokens in a sample. A model needs training to "
        "learn SPy, and then writes it: `codetune generate` and `codetune spy decode` give Python back. "
        "To train on plain Python, pass --no-spy."
    )
    return textwrap.fill(note, 100, break_on_hyphens=False)
