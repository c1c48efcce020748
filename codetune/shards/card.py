"""The data card: the manifest, for people."""

from codetune.markdown import code, table
from codetune.shards.manifest import Manifest, SourceInfo

CARD = "README.md"

_SPY = """
Python is stored as SPy: the same syntax tree in fewer tokens, after SimPy (arXiv:2404.16333). A model that is
trained on it writes SPy; `codetune generate` and `codetune spy decode` turn that back into Python.
"""
_GATED = """
**Terms.** A source is gated. Whoever passes this folder on must pass on its terms, have each recipient accept
them on the page above, and honour its opt-outs.
"""


def data_card(manifest: Manifest, licenses: dict[str, int]) -> str:
    """Return the card's Markdown. `licenses` counts the kept documents under each licence."""
    documents = manifest.documents
    splits = [(name, split) for name, split in manifest.splits.items() if split.shards]
    data_files = "".join(f"\n  - split: {name}\n    path: {name}/*.arrow" for name, _ in splits)
    split_sizes = [
        (name, f"{split.documents:,}", f"{split.rows:,}", f"{split.tokens:,}", len(split.shards))
        for name, split in splits
    ]
    fates = [("read", f"{documents.read:,}"), ("kept", f"{documents.kept:,}")]
    fates += [(f"dropped: {code(reason)}", f"{count:,}") for reason, count in documents.dropped.items()]
    fates += [(f"kept, changed: {code(change)}", f"{count:,}") for change, count in documents.changed.items()]
    by_license = sorted(licenses.items(), key=lambda item: (-item[1], item[0]))
    settings = [
        (code(name), code(value)) for name, value in manifest.settings.items() if value not in (None, [])
    ]
    lineage = f" It was derived from `{manifest.parent}`." if manifest.parent else ""
    if manifest.previous:
        fingerprints = ", ".join(f"`{earlier}`" for earlier in manifest.previous)
        lineage += f" It holds only what these folders lack: {fingerprints}."
    return f"""---
tags:
- codetune
configs:
- config_name: default
  data_files:{data_files}
---

# Packed {manifest.kind} for fine-tuning

Rows of up to {manifest.seq_length:,} tokens, made by codetune for {code(manifest.model.id)}.
The fingerprint is `{manifest.fingerprint}`.{lineage}
{_SPY if manifest.holds_spy else ""}
{table(["Split", "Documents", "Rows", "Tokens", "Shards"], split_sizes)}

## Use

```sh
codetune train --shards THIS_FOLDER
```

```python
import datasets

rows = datasets.load_dataset("arrow", data_files="THIS_FOLDER/train/*.arrow", split="train")
```

`tokenizer/` loads with `AutoTokenizer`. `documents/` has one row for each document that was read.

## Sources

{sources_table(manifest.sources)}
{_GATED if any(source.terms for source in manifest.sources) else ""}
Tokens can be turned back into the text, so each document's licence applies to this folder.

{table(["Licence of the document", "Kept"], [(code(name), f"{count:,}") for name, count in by_license])}

## Documents

{table(["Documents", "Count"], fates)}

## Settings

{table(["Setting", "Value"], settings)}
"""


def sources_table(sources: list[SourceInfo]) -> str:
    return table(["Source", "Repository", "Version", "Licence", "Terms"], map(_source_row, sources))


def _source_row(source: SourceInfo) -> list[str]:
    cells = (source.name, source.repository, source.version, source.license, source.terms)
    return [code(value) if value else "" for value in cells]
