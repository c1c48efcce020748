"""Finds the files and the folder that hold an outsize share of the tokens of a folder of code."""

import posixpath
from collections import Counter
from pathlib import Path

from codetune.shards.ledger import read_ledger, tokens_of
from codetune.shards.manifest import Manifest

_SHARE_OF_A_FILE = 0.1
_TIMES_THE_MEAN = 3  # In a small corpus, every file has a large share.
_SHARE_OF_A_FOLDER = 0.5
_MOST_DOCUMENTS = 500_000  # A larger ledger takes too long to read for a summary.


def outsize_shares(folder: Path, manifest: Manifest) -> dict[str, float]:
    """Return the deepest folder with most of the tokens, unless it has all of them, and each file with over a tenth."""
    if manifest.kind != "code" or manifest.documents.read > _MOST_DOCUMENTS:
        return {}
    files = Counter[str]()
    for path in manifest.ledger_files:
        ledger = read_ledger(folder, path, ["id", "location", "path", "pieces"])
        for location, name, tokens in zip(
            ledger["location"].to_pylist(),
            ledger["path"].to_pylist(),
            tokens_of(ledger).tolist(),
            strict=True,
        ):
            # A source file's location is its path, where a record's is its line.
            if tokens and name and posixpath.basename(location) == posixpath.basename(name):
                files[location] += tokens
    folders = Counter[str]()
    for name, tokens in files.items():
        while name := posixpath.dirname(name).strip("/"):
            folders[f"{name}/"] += tokens

    total = manifest.tokens
    large_folders = [name for name, tokens in folders.items() if _SHARE_OF_A_FOLDER * total < tokens < total]
    least = max(_SHARE_OF_A_FILE, min(_TIMES_THE_MEAN / manifest.documents.kept, _SHARE_OF_A_FOLDER)) * total
    large_files = [name for name, tokens in files.most_common() if least < tokens < total]
    names = [*sorted(large_folders, key=len)[-1:], *large_files]
    return {name: (folders[name] or files[name]) / total for name in names}
