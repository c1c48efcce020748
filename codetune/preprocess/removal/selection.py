"""Finds the documents that an opt-out names, and the copies of them that stand under other names."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codetune.arrays import Array
from codetune.errors import CodetuneError
from codetune.models.trained_on import surest_name
from codetune.preprocess.curation.opt_outs import (
    hash_of,
    hashed,
    hashed_folders,
    names_of,
    read_list,
    wanted_values,
)
from codetune.preprocess.curation.path_patterns import is_pattern, matches, with_stored
from codetune.preprocess.settings import RemoveSettings
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest, Removed, StoredPattern

log = logging.getLogger(__name__)

_COLUMNS = [
    "id",
    "source",
    "location",
    "repo",
    "path",
    "also_in",
    "content_hash",
    "dropped",
    "duplicate_of",
    "split",
]


@dataclass(frozen=True)
class Selection:
    ids: Array  # Of the ledger's rows that go.
    copies: dict[str, int]  # Stored copies by repository. They are among `ids` only with --with-copies.
    unmatched: list[str]
    opt_outs: set[str]  # Hashes of the names that keep all this out of later folders.
    patterns: list[StoredPattern]  # The folder's earlier patterns and the new ones, for the same purpose.
    removed: Removed


def select(folder: Path, manifest: Manifest, settings: RemoveSettings) -> Selection:
    """Select the documents that the settings name, with their copies if asked, and the opt-outs to store."""
    rows, unmatched, opt_outs = _find_named(folder, manifest, settings)
    # A document with several names also opts out by its own path, since a later source may lack the others.
    opt_outs |= _hashed_paths(rows.filter(pc.field("also_in").is_valid()))
    copies = _copies(folder, manifest, rows)
    stored_copies = copies.filter(pc.field("dropped").is_null())
    if settings.with_copies:
        rows = pa.concat_tables([rows, copies])
        opt_outs |= _hashed_paths(copies)
        opt_outs |= {hash_of("hash", value) for value in rows["content_hash"].drop_null().to_pylist()}
    by_repo = Counter(repo or "(no repository)" for repo in stored_copies["repo"].to_pylist())
    return Selection(
        ids=rows["id"].to_numpy(),
        copies=dict(by_repo.most_common()),
        unmatched=unmatched,
        opt_outs=opt_outs,
        patterns=with_stored(manifest.without_patterns, list(filter(is_pattern, settings.path))),
        removed=manifest.removed.joined(_removed(rows, manifest)),
    )


def _find_named(
    folder: Path, manifest: Manifest, settings: RemoveSettings
) -> tuple[pa.Table, list[str], set[str]]:
    """Return the ledger's rows that the settings name, the unmatched names, and the opt-outs. One name must match."""
    listed = read_list(settings.list) if settings.list else []
    wanted = wanted_values([*settings.repo, *listed], [*settings.path, *listed], [*settings.hash, *listed])
    value_sets = {kind: pa.array(values, pa.string()) for kind, values in wanted.items()}
    patterns = [name for name in settings.path if is_pattern(name)]
    opt_outs = hashed(wanted) | hashed_folders(patterns)
    selected = []
    matched: set[str] = set()
    without_repo = 0
    for path in manifest.ledger_files:
        ledger = read_ledger(folder, path, _COLUMNS)
        without_repo += len(ledger.filter(pc.field("repo").is_null() & pc.field("dropped").is_null()))
        aliases = _under_every_name(ledger, manifest)
        hits = np.zeros(len(aliases), bool)
        for kind, values in names_of(aliases):
            found = pc.is_in(values, value_sets[kind])
            matched.update(wanted[kind][value] for value in values.filter(found).unique().to_pylist())
            hits |= found.to_numpy()
        for pattern in patterns:
            found = _matching(aliases, pattern)
            if found.any():
                matched.add(pattern)
            opt_outs |= _hashed_paths(aliases.filter(found))  # So these files stay out in any source.
            hits |= found
        hit_ids = aliases["id"].filter(hits).combine_chunks()
        selected.append(ledger.filter(pc.field("id").isin(hit_ids)))

    if without_repo and wanted["repo"]:
        log.warning("%d stored documents name no repository, so they could not be checked.", without_repo)
    asked = (*settings.repo, *settings.path, *settings.hash, *listed)
    unmatched = [name for name in asked if name not in matched]
    if not matched:
        which = unmatched[0] if len(unmatched) == 1 else f"any of the {len(unmatched):,} names"
        raise CodetuneError(
            f"No document in {folder} matches {which}. See the names in its documents/ ledger."
        )
    return pa.concat_tables(selected), unmatched, opt_outs


def _removed(rows: pa.Table, manifest: Manifest) -> Removed:
    """Return what a model that learned from these rows would have recorded: their hashes, and the folder's."""
    names = map(surest_name, *(rows[name].to_pylist() for name in ("content_hash", "repo", "path")))
    were_trained = "train" in rows["split"].unique().to_pylist()
    folders = Removed(folders=[manifest.fingerprint] if were_trained else [])
    return folders.joined(Removed.of_names(filter(None, names)))


def _under_every_name(ledger: pa.Table, manifest: Manifest) -> pa.Table:
    """Return a row for each name of each document: its own, those in `also_in`, and its checkout's Git address."""
    columns = ["id", "repo", "path", "content_hash"]
    also_in = ledger["also_in"].combine_chunks()
    owners = ledger.take(pc.list_parent_indices(also_in))
    repos, paths = pc.list_flatten(also_in).flatten()
    others = pa.table([owners["id"], repos, paths, owners["content_hash"]], columns)
    tables = [ledger.select(columns), others]
    # In older folders, only the manifest has a checkout's address.
    origins = {source.name: source.repository for source in manifest.sources if source.repository}
    for source, origin in origins.items():
        full_paths = pc.binary_join_element_wise(ledger["repo"], ledger["path"], "/")
        is_nested = pc.equal(full_paths, ledger["location"])  # It is in a nested checkout.
        own = ledger.filter(pc.and_not(pc.equal(ledger["source"], source), is_nested)).select(columns)
        tables.append(own.set_column(columns.index("repo"), "repo", pa.repeat(origin, len(own))))
    return pa.concat_tables(tables)


def _hashed_paths(rows: pa.Table) -> set[str]:
    names = zip(rows["repo"].to_pylist(), rows["path"].to_pylist(), strict=True)
    return {hash_of("path", f"{repo}/{path}" if repo else path) for repo, path in names if path}


def _copies(folder: Path, manifest: Manifest, rows: pa.Table) -> pa.Table:
    """Return the other documents that have the content of `rows`, or are in one group of duplicates with them."""
    columns = ("id", "duplicate_of", "content_hash")
    ids, originals, hashes = (rows[name].drop_null().unique() for name in columns)
    ids_and_originals = pa.concat_arrays([ids, originals])
    is_copy = (
        pc.field("id").isin(originals)
        | pc.field("content_hash").isin(hashes)
        | pc.field("duplicate_of").isin(ids_and_originals)
    )
    wanted = is_copy & ~pc.field("id").isin(ids)
    return pa.concat_tables(
        read_ledger(folder, path, _COLUMNS).filter(wanted) for path in manifest.ledger_files
    )


def _matching(ledger: pa.Table, pattern: str) -> Array:
    names = zip(ledger["repo"].to_pylist(), ledger["path"].to_pylist(), strict=True)
    return np.fromiter((matches(pattern, repo, path) for repo, path in names), bool, len(ledger))
