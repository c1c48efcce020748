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
    """Return the share of the tokens in the deepest folder that has over half, and in each outsize file.

    A file is outsize with over a tenth, and either three times the mean or half. What holds all tokens is left out.
    """
    if manifest.kind != "code" or manifest.documents.read > _MOST_DOCUMENTS:
        return {}
    files = _tokens_by_file(folder, manifest)
    folders = Counter[str]()
    for location, tokens in files.items():
        ancestor = location
        while ancestor := posixpath.dirname(ancestor).strip("/"):
            folders[f"{ancestor}/"] += tokens

    total = manifest.tokens
    large_folders = [name for name, tokens in folders.items() if _SHARE_OF_A_FOLDER * total < tokens < total]
    well_above_the_mean = min(_TIMES_THE_MEAN / manifest.documents.kept, _SHARE_OF_A_FOLDER)
    least = max(_SHARE_OF_A_FILE, well_above_the_mean) * total
    large_files = [name for name, tokens in files.most_common() if least < tokens < total]
    deepest = sorted(large_folders, key=len)[-1:]
    tokens_in = {**files, **folders}
    return {name: tokens_in[name] / total for name in [*deepest, *large_files]}


def _tokens_by_file(folder: Path, manifest: Manifest) -> Counter[str]:
    """Return the stored tokens of each source file, by its location. The records of a dataset are left out."""
    files = Counter[str]()
    for part in manifest.ledger_files:
        ledger = read_ledger(folder, part, ["id", "location", "path", "pieces"])
        locations = ledger["location"].to_pylist()
        paths = ledger["path"].to_pylist()
        for location, path, tokens in zip(locations, paths, tokens_of(ledger).tolist(), strict=True):
            # A source file's location is its path, where a record's is its line.
            if tokens and path and posixpath.basename(location) == posixpath.basename(path):
                files[location] += tokens
    return files
