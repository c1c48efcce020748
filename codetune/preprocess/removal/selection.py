"""Finds the documents that an opt-out names, and the copies of them that stand under other names."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codetune.arrays import Array
from codetune.errors import CodetuneError
from codetune.preprocess.settings import RemoveSettings
from codetune.preprocess.sources.decoding import guess_encoding
from codetune.preprocess.sources.walking import printable
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest

log = logging.getLogger(__name__)

_COLUMNS = ["id", "repo", "path", "content_hash", "dropped", "duplicate_of"]
_ADDRESS = r"^(?:\w+://[^/]+/|\w+@[^:]+:|(?:www\.)?\w+\.(?:com|org|co)/)|(?:\.git|/\*|/(?:-/)?tree/.*)?/?$"
_DEEPEST = 4  # Parts of a name that are matched alone: an owner, a repository, a checkout inside it.


@dataclass(frozen=True)
class Selection:
    ids: Array  # Of the ledger's rows that go.
    copies: dict[str, int]  # Stored copies by repository. They are among `ids` only with --with-copies.
    unmatched: list[str]


def select(folder: Path, manifest: Manifest, settings: RemoveSettings) -> Selection:
    listed = _read_list(settings.list) if settings.list else []
    # For each column, the values that match and the names that they were asked by.
    wanted = {
        "repo": {re.sub(_ADDRESS, "", name.strip().lower()): name for name in (*settings.repo, *listed)},
        "path": {name: name for name in (*settings.path, *listed)},
        "hash": {name.lower(): name for name in (*settings.hash, *listed)},
    }
    known = {kind: pa.array(map(printable, names), pa.string()) for kind, names in wanted.items()}
    named, matched, unnamed = [], set[str](), 0
    for path in manifest.ledger_files:
        ledger = read_ledger(folder, path, _COLUMNS)
        unnamed += len(ledger.filter(pc.field("repo").is_null() & pc.field("dropped").is_null()))
        hits = np.zeros(len(ledger), bool)
        for kind, values in _names_of(ledger):
            found = pc.is_in(values, known[kind])
            matched.update(
                wanted[kind].get(value, value) for value in values.filter(found).unique().to_pylist()
            )
            hits |= found.to_numpy()
        named.append(ledger.filter(hits))
    if unnamed and wanted["repo"]:
        log.warning("%d stored documents name no repository, so they could not be checked.", unnamed)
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


def _names_of(ledger: pa.Table) -> Iterator[tuple[str, pa.ChunkedArray]]:
    repos = pc.replace_substring_regex(pc.utf8_lower(ledger["repo"]), _ADDRESS, "")
    yield "repo", repos
    for parts in range(_DEEPEST):
        yield "repo", pc.replace_substring_regex(repos, f"^((?:[^/]*/){{{parts}}}[^/]*)/.*", r"\1")
    yield "path", ledger["path"]
    yield "path", pc.binary_join_element_wise(ledger["repo"], ledger["path"], "/")
    yield "hash", ledger["content_hash"]


def _read_list(file: Path) -> list[str]:
    content = file.read_bytes()
    lines = content.decode(guess_encoding(content), "replace").removeprefix("\ufeff").splitlines()
    return [name for line in lines if (name := re.sub(r"(?:^|\s)#.*", "", line).strip().strip('"'))]
