"""Finds the documents that an opt-out names, and the copies of them that stand under other names."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codetune.errors import CodetuneError
from codetune.preprocess.settings import RemoveSettings
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest
from codetune.shards.rows import Array

_COLUMNS = ["id", "repo", "path", "content_hash", "dropped", "duplicate_of"]
_ADDRESS = re.compile(r"^https?://[^/]+/|(?:\.git)?/?$")


@dataclass(frozen=True)
class Selection:
    ids: Array  # Of the ledger's rows that go.
    copies: dict[str, int]  # Stored copies by repository. They are among `ids` only with --with-copies.
    unmatched: list[str]


def select(folder: Path, manifest: Manifest, settings: RemoveSettings) -> Selection:
    listed = _read_list(settings.list) if settings.list else []
    # For each column, the values that match and the names that they were asked by.
    wanted = {
        "repo": {_repo(name): name for name in (*settings.repo, *listed)},
        "path": {name: name for name in (*settings.path, *listed)},
        "content_hash": {name.lower(): name for name in (*settings.hash, *listed)},
    }
    named, matched = [], set[str]()
    for path in manifest.ledger_files:
        ledger = read_ledger(folder, path, _COLUMNS)
        repos = pc.replace_substring_regex(pc.utf8_lower(ledger["repo"]), _ADDRESS.pattern, "")
        owners = pc.replace_substring_regex(repos, "/.*", "/*")
        hits = np.zeros(len(ledger), bool)
        for column, values in [
            ("repo", repos),
            ("repo", owners),
            *((c, ledger[c]) for c in list(wanted)[1:]),
        ]:
            found = pc.is_in(values, pa.array(list(wanted[column]), pa.string()))
            matched.update(map(wanted[column].__getitem__, values.filter(found).unique().to_pylist()))
            hits |= found.to_numpy()
        named.append(ledger.filter(hits))
    unmatched = [
        name for name in (*settings.repo, *settings.path, *settings.hash, *listed) if name not in matched
    ]
    if not matched:
        asked = unmatched[0] if len(unmatched) == 1 else f"any of the {len(unmatched):,} names"
        raise CodetuneError(
            f"No document in {folder} matches {asked}. See the names in its documents/ ledger."
        )
    rows = pa.concat_tables(named)
    copies = _stored_copies(folder, manifest, rows)
    ids = pa.chunked_array(rows["id"].chunks + copies["id"].chunks * settings.with_copies, pa.int64())
    by_repo = Counter(repo or "(no repository)" for repo in copies["repo"].to_pylist())
    return Selection(ids.to_numpy(), dict(by_repo.most_common()), unmatched)


def _stored_copies(folder: Path, manifest: Manifest, rows: pa.Table) -> pa.Table:
    """Those that dedup kept in the place of `rows`, and those that have the same content."""
    ids, firsts, hashes = (rows[name].drop_null().unique() for name in ("id", "duplicate_of", "content_hash"))
    is_copy = pc.field("id").isin(firsts) | pc.field("content_hash").isin(hashes)
    wanted = is_copy & pc.field("dropped").is_null() & ~pc.field("id").isin(ids)
    return pa.concat_tables(
        read_ledger(folder, path, _COLUMNS).filter(wanted) for path in manifest.ledger_files
    )


def _repo(name: str) -> str:
    return _ADDRESS.sub("", name.strip().lower())


def _read_list(file: Path) -> list[str]:
    from codetune.preprocess.sources.decoding import guess_encoding

    content = file.read_bytes()
    lines = content.decode(guess_encoding(content) or "utf-8", "replace").removeprefix("\ufeff").splitlines()
    return [name for line in lines if (name := line.strip().strip('"')) and not name.startswith("#")]
