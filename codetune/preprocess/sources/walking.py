"""Lists the files of a folder as git would show them, in an order that no file system changes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pathspec

from codetune.preprocess.sources.unchanging import Stamp, stamp_of
from codetune.shards.manifest import MANIFEST, WORK

Rules = list[tuple[Path, pathspec.GitIgnoreSpec]]

SHARD_FOLDER_PARTS = {MANIFEST, "tokenizer", "documents"}


class LocalFile(NamedTuple):
    path: str
    name: str  # Within the source.
    stamp: Stamp
    repo: str | None = None
    name_in_repo: int = 0  # Where, in `name`, the path within its repository starts.
    above: str = ""  # The folders between that repository's root and the source.
    is_named: bool = False  # By the user, and not found in a folder.

    @property
    def size(self) -> int:
        return self.stamp[0]


def walk(root: Path, out: Path | None) -> Iterator[LocalFile]:
    """Skips what .gitignore names, hidden entries, virtual environments, shard folders, and links to folders."""
    root = root.resolve()
    checkout = _checkout_of(root) or root
    rules = [
        rule
        for folder in reversed(root.parents)
        if folder.is_relative_to(checkout)
        for rule in _rules(folder)
    ]
    if _is_ignored(f"{root}/", rules):  # The user named it, so the rules that hide all of it do not apply.
        rules = []
    for file in _walk(root, "", rules, printable(checkout.name), 0, out):
        yield file if file.name_in_repo else file._replace(above=_between(checkout, root))


def named_file(path: Path, name: str) -> LocalFile:
    """One that the user named, itself or by a glob."""
    file, folder = (
        LocalFile(str(path.absolute()), name, stamp_of(path.stat()), is_named=True),
        path.parent.resolve(),
    )
    if not (checkout := _checkout_of(folder)):
        return file
    return file._replace(
        repo=printable(checkout.name), name_in_repo=name.rfind("/") + 1, above=_between(checkout, folder)
    )


def _checkout_of(folder: Path) -> Path | None:
    return next((one for one in (folder, *folder.parents) if (one / ".git").exists()), None)


def _between(checkout: Path, folder: Path) -> str:
    return "".join(f"{printable(part)}/" for part in folder.relative_to(checkout).parts)


def printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which Arrow cannot store."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _walk(
    folder: Path, prefix: str, rules: Rules, repo: str, name_in_repo: int, out: Path | None
) -> Iterator[LocalFile]:
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    is_shard_folder = WORK in entries or entries.keys() >= SHARD_FOLDER_PARTS
    if prefix and (folder == out or is_shard_folder or "pyvenv.cfg" in entries):
        return
    if prefix and ".git" in entries:
        rules, repo, name_in_repo = [], prefix.rstrip("/"), len(prefix)
    if ".gitignore" in entries:
        rules = rules + _rules(folder)
    for name, entry in sorted(entries.items()):
        if name.startswith(".") or name == "__pycache__":
            continue
        if entry.is_dir(follow_symlinks=False):
            if not _is_ignored(f"{entry.path}/", rules):
                yield from _walk(
                    Path(entry.path), f"{prefix}{printable(name)}/", rules, repo, name_in_repo, out
                )
        elif entry.is_file() and not _is_ignored(entry.path, rules):
            yield LocalFile(entry.path, prefix + printable(name), stamp_of(entry.stat()), repo, name_in_repo)


def _rules(folder: Path) -> Rules:
    if not (folder / ".gitignore").is_file():
        return []
    lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [(folder, pathspec.GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    """Git passes over a line that is no pattern."""
    try:
        pathspec.GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_ignored(path: str, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path[len(str(folder)) + 1 :]).include
        if verdict is not None:
            return verdict
    return False
