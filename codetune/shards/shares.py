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
    """Return each outsize source folder or file with its share of the tokens: {"vendor/": 0.6, "a.py": 0.2}."""
    if manifest.kind != "code" or manifest.documents.read > _MOST_DOCUMENTS:
        return {}
    files = _tokens_by_file(folder, manifest)
    total = manifest.tokens
    outsize = _outsize_folder(files, total) | _outsize_files(files, total, manifest.documents.kept)
    return {name: tokens / total for name, tokens in outsize.items()}


def _outsize_folder(files: Counter[str], total: int) -> dict[str, int]:
    """Return the deepest folder that has over half of the tokens but not all, if there is one, with its tokens."""
    folders = Counter[str]()
    for location, tokens in files.items():
        ancestor = location
        while ancestor := posixpath.dirname(ancestor).strip("/"):
            folders[f"{ancestor}/"] += tokens
    large = [name for name, tokens in folders.items() if _SHARE_OF_A_FOLDER * total < tokens < total]
    return {name: folders[name] for name in sorted(large, key=len)[-1:]}


def _outsize_files(files: Counter[str], total: int, documents: int) -> dict[str, int]:
    """Return the outsize files with their tokens, the largest first. A file that has all tokens is left out.

    A file is outsize with over half of the tokens, or with over a tenth and three times a document's mean.
    """
    well_above_the_mean = min(_TIMES_THE_MEAN / documents, _SHARE_OF_A_FOLDER)
    threshold = max(_SHARE_OF_A_FILE, well_above_the_mean) * total
    return {name: tokens for name, tokens in files.most_common() if threshold < tokens < total}


def _tokens_by_file(folder: Path, manifest: Manifest) -> Counter[str]:
    """Return the stored tokens of each source file, by its location. The records of a dataset are left out."""
    files = Counter[str]()
    for part in manifest.ledger_files:
        ledger = read_ledger(folder, part, ["id", "location", "path", "pieces"])
        locations = ledger["location"].to_pylist()
        paths = ledger["path"].to_pylist()
        for location, path, tokens in zip(locations, paths, tokens_of(ledger).tolist(), strict=True):
            # A source file's location ends in its own name. A record's location is its place in a dataset.
            if tokens and path and posixpath.basename(location) == posixpath.basename(path):
                files[location] += tokens
    return files
