"""Finds the documents that an opt-out names, and the copies of them that stand under other names."""

import functools
import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pathspec
import pyarrow as pa
import pyarrow.compute as pc

from codetune.arrays import Array
from codetune.errors import CodetuneError
from codetune.preprocess.curation.opt_outs import names_of, read_list, wanted_values
from codetune.preprocess.settings import RemoveSettings
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest

log = logging.getLogger(__name__)

_COLUMNS = ["id", "repo", "path", "content_hash", "dropped", "duplicate_of"]


@dataclass(frozen=True)
class Selection:
    ids: Array  # Of the ledger's rows that go.
    copies: dict[str, int]  # Stored copies by repository. They are among `ids` only with --with-copies.
    unmatched: list[str]


def select(folder: Path, manifest: Manifest, settings: RemoveSettings) -> Selection:
    listed = read_list(settings.list) if settings.list else []
    wanted = wanted_values([*settings.repo, *listed], [*settings.path, *listed], [*settings.hash, *listed])
    known = {kind: pa.array(values, pa.string()) for kind, values in wanted.items()}
    named, matched, unnamed = [], set[str](), 0
    for path in manifest.ledger_files:
        ledger = read_ledger(folder, path, _COLUMNS)
        unnamed += len(ledger.filter(pc.field("repo").is_null() & pc.field("dropped").is_null()))
        hits = np.zeros(len(ledger), bool)
        for kind, values in names_of(ledger):
            found = pc.is_in(values, known[kind])
            matched.update(wanted[kind][value] for value in values.filter(found).unique().to_pylist())
            hits |= found.to_numpy()
        named.append(ledger.filter(hits))
    globs = [name for name in settings.path if name not in matched and re.search(r"[*?]|/$", name)]
    if (
        globs and matched
    ):  # Such a command has always removed only its exact matches, and must not come to remove more.
        log.warning(
            "%s is no pattern beside names that match exactly. Remove it in a command of its own.", globs[0]
        )
    elif globs:
        for path in manifest.ledger_files:
            ledger = read_ledger(folder, path, _COLUMNS)
            by_glob = {glob: _matching(ledger, glob) for glob in globs}
            matched.update(glob for glob, hits in by_glob.items() if hits.any())
            named.append(ledger.filter(np.any(list(by_glob.values()), axis=0)))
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


def _matching(ledger: pa.Table, glob: str) -> Array:
    """As in .gitignore, also after the repository's name. Brackets are themselves, as in pages/[id].tsx."""

    def matches(repo: str | None, path: str | None) -> bool:
        inner = glob.removeprefix(f"{repo}/") if repo else glob
        lines = (glob, f"/{inner}") if inner not in ("", glob) else (glob,)
        return path is not None and _pattern(lines).match_file(path)

    return np.fromiter(
        map(matches, ledger["repo"].to_pylist(), ledger["path"].to_pylist()), bool, len(ledger)
    )


@functools.cache
def _pattern(lines: tuple[str, ...]) -> pathspec.GitIgnoreSpec:
    return pathspec.GitIgnoreSpec.from_lines(re.sub(r"[][\\!#]", r"\\\g<0>", line) for line in lines)
