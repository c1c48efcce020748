"""The list that --without names, and what it adds to the opt-outs of the previous folders."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from codetune.errors import UsageError
from codetune.preprocess.curation.opt_outs import (
    hash_of,
    hashed,
    hashed_folders,
    moved_paths,
    read_list,
    wanted_values,
    within_limit,
)
from codetune.shards.manifest import Manifest
from codetune.sources.unit import Source
from codetune.units import listing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OptOutList:
    hashes: frozenset[str]  # Of the listed names, and of those that the previous folders keep.
    file: Path | None = None
    names: list[str] = field(default_factory=list)
    moved: frozenset[str] = frozenset()  # The listed paths that were found further down in a source.

    def report(self, matched: Collection[str], without_repo: int) -> None:
        """Warn of the listed names that matched nothing, and of the documents that could not be checked.

        `matched` has the hashes that dropped a document. `without_repo` counts the kept ones that name no repository.
        """
        if not self.file:
            return
        if without_repo:
            log.warning(
                f"{without_repo:,} kept documents name no repository, so --without could not check that of them."
            )
        unmatched = [
            name for name in self.names if name not in self.moved and _hashes_of(name).isdisjoint(matched)
        ]
        if unmatched:
            log.warning(
                f"No document matches {len(unmatched):,} of the {len(self.names):,} names in {self.file}: "
                f"{listing(unmatched)}. It takes repositories, owners, paths, folders and hashes."
            )


def read_opt_outs(file: Path | None, sources: list[Source], previous: list[Manifest]) -> OptOutList:
    """Return the hashes of all that must be left out: the names in `file` and the previous folders' opt-outs.

    A file that opted out under a shorter path than it now has (a.py, now app/a.py) is added under its new path.
    """
    names = read_list(file) if file else []
    if patterns := [name for name in names if "*" in name.removesuffix("/*")]:
        raise UsageError(
            f"{file} lists the pattern {patterns[0]}, and takes only names. Pass that as --exclude."
        )
    # The list does not say what kind each name is, so it is hashed as every kind.
    hashes = hashed(wanted_values(repos=names, paths=names, hashes=names))
    if any(source.code_files for source in sources):  # Without files, `name/` can only mean an owner.
        hashes |= hashed_folders(names)
    earlier_sources: set[str] = set()
    for manifest in previous:
        hashes.update(manifest.without)
        earlier_sources.update(source.name for source in manifest.sources)
    moved: dict[str, str] = {}
    if hashes:
        for source in sources:
            other_sources = earlier_sources - {source.description.name}
            moved |= moved_paths(source.code_files, names, hashes, other_sources)
    hashes.update(hash_of("path", path) for path in moved)
    return OptOutList(frozenset(within_limit(hashes)), file, names, frozenset(moved.values()))


def _hashes_of(name: str) -> set[str]:
    return {*hashed(wanted_values([name], [name], [name])), hash_of("folder", name.strip("/"))}
