"""Lists the files that a glob matches, without those that would be skipped in a folder, such as ignored ones."""

import functools
import glob
import itertools
import logging
import os
from pathlib import Path

from codetune.sources.splits import holds_records
from codetune.sources.walking import LocalFile, named_file, printable, walk, written_by_codetune

log = logging.getLogger(__name__)


def split_glob(path: Path) -> tuple[Path, str]:
    """Return the folder in which a glob starts, and the pattern from there on."""
    root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    return root, path.relative_to(root).as_posix()


def matching_files(root: Path, pattern: str, out: Path | None) -> list[LocalFile]:
    """Return the matching files, and those in matching folders. Warn of matches that `walk` hides, and skip them.

    Files of records are often ignored by git, or are links into a cache. So if only such files match, none is
    skipped; with `**` in the pattern, that holds only if `walk` hides them all. `out` is the output folder.
    """
    if not root.is_dir():
        return []
    matches = _matches(root, pattern)
    files = [path for path in matches if os.path.isfile(path)]  # noqa: PTH113 - Path's raises on a loop of links.
    takes_whole_folders = "**" not in pattern or pattern.endswith("**")
    folders = [path for path in matches if path.is_dir()] if takes_whole_folders else []
    records = [path for path in files if holds_records(path.name)]
    are_all_records = len(records) == len(matches)
    if are_all_records and "**" not in pattern:
        return _as_named(records, root)

    names = {_name_of(path, root) for path in files}
    prefixes = tuple(f"{_name_of(path, root)}/".removeprefix("./") for path in folders)
    found = [file for file in walk(root, out) if file.name in names or file.name.startswith(prefixes)]
    if are_all_records and not found:
        return _as_named(records, root)
    if hidden := sorted(names - {file.name for file in found}):
        log.warning(
            f"Of the files that match, {len(hidden):,} are left out, such as {hidden[0]}. Git ignores them, or they "
            "lie in a virtual environment or behind a link. To read some, pass their own folder as --dataset."
        )
    return found


def _matches(root: Path, pattern: str) -> list[Path]:
    """Return the files and folders that match, except hidden ones and those inside codetune's own output."""
    is_output = functools.cache(written_by_codetune)
    allows_hidden = _has_hidden_part(pattern)  # As in a shell.
    matches = []
    # Unlike the glob module, pathlib follows no link for `**`, so it cannot go round in circles.
    for path in sorted(root.glob(pattern)):
        parts = path.relative_to(root).parts
        folders_on_the_way = [root.joinpath(*parts[:depth]) for depth in range(1, len(parts))]
        is_hidden = _has_hidden_part("/".join(parts))
        if not any(map(is_output, folders_on_the_way)) and (allows_hidden or not is_hidden):
            matches.append(path)
    return matches


def _has_hidden_part(path: str) -> bool:
    return any(part.startswith(".") for part in path.split("/"))


def _as_named(paths: list[Path], root: Path) -> list[LocalFile]:
    return [named_file(path, _name_of(path, root)) for path in paths]


def _name_of(path: Path, root: Path) -> str:
    return printable(path.relative_to(root).as_posix())
