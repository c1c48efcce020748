"""Reads what --decontaminate names, and what the previous folders kept out, so that it stays out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from codetune.encode.documents import is_folder
from codetune.errors import CodetuneError, UsageError
from codetune.models.files import looks_like_hub_id
from codetune.network import is_url, redact_url
from codetune.preprocess.curation.contamination import passages_of
from codetune.preprocess.previous.inheriting import Previous
from codetune.shards.folder import ShardFolder
from codetune.shards.manifest import hash_lines
from codetune.sources.datafile import format_of
from codetune.sources.open import read_records


@dataclass
class Avoided:
    passages: set[str] = field(default_factory=set)  # Of benchmarks.
    folders: list[str] = field(default_factory=list)  # Shard folders, for their validation.
    digests: dict[str, str] = field(default_factory=dict)  # Of each benchmark and folder, by name.

    def add(self, name: str) -> set[str]:
        """Add a benchmark's passages or a shard folder, and return the digests that are now avoided through it.

        A folder's digest is its fingerprint. One that `remove` made also counts as the folder that it was made from.
        """
        path = Path(name).expanduser()
        stored_name = str(path.resolve()) if path.exists() else redact_url(name)
        is_data_file = format_of(redact_url(name))
        if not is_data_file and is_folder(name):
            manifest = ShardFolder(name).manifest()
            self.folders.append(name)
            self.digests[stored_name] = manifest.fingerprint
            return {manifest.fingerprint, manifest.parent or manifest.fingerprint}
        passages = passages_of(read_records(name), name)
        self.passages |= passages
        self.digests[stored_name] = hash_lines(sorted(passages))
        return {self.digests[stored_name]}


def read_avoided(names: Iterable[str], previous: list[Previous]) -> Avoided:
    """Read `names`, and then whatever else the previous folders avoided, which must still have the same digest."""
    avoided = Avoided()
    covered: set[str] = set()
    for name in names:
        covered |= avoided.add(name)
    for folder in reversed(previous):
        for name, digest in folder.manifest.decontaminated.items():
            if digest not in covered:
                covered |= _read_again(name, avoided)
            if digest not in covered:
                raise UsageError(
                    f"{folder.place} was made with --decontaminate {name}, which is not here as it was. "
                    "Pass it again with --decontaminate."
                )
    return avoided


def _read_again(name: str, avoided: Avoided) -> set[str]:
    """Add a benchmark or folder that a manifest names, and return its digests, or none if it cannot be read.

    The manifest may be a stranger's, so no URL is fetched and no error is quoted.
    """
    if is_url(name) or not (looks_like_hub_id(name) or Path(name).exists()):
        return set()
    try:
        return avoided.add(name)
    except (CodetuneError, OSError):
        return set()
