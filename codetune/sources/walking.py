"""Lists the files of a folder as git would show them, in an order that no file system changes."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import pathspec

from codetune.files import GITIGNORE
from codetune.models.runs import LOCK, METRICS
from codetune.models.traits import TRAITS
from codetune.models.winner import ROUNDS
from codetune.shards.manifest import MANIFEST, WORK
from codetune.sources.checkouts import checkout_of, listed_by_git
from codetune.sources.streams import Stamp, stamp_of


class LocalFile(NamedTuple):
    path: str  # On this machine.
    name: str  # Its path within the source.
    stamp: Stamp
    repo: str | None = None
    name_in_repo: int = 0  # Where, in `name`, the path within its repository starts.
    above: str = ""  # The folders between that repository's root and the source.
    is_named: bool = False  # By the user, and not found in a folder.
    # Why it is not the team's own code, as far as that is known before it is read.
    left_out: str | None = None
    waived: frozenset[str] = frozenset()  # The reasons to leave it out that are overruled for this file.
    origin: str | None = None  # The `owner/name` that its repository was cloned from.

    @property
    def size(self) -> int:
        return self.stamp[0]


def walk(root: Path, out: Path | None) -> Iterator[LocalFile]:
    """Yield a folder's files, except ignored and hidden ones, virtual environments, `out` and codetune's own output."""
    root = root.resolve()
    checkout = checkout_of(root)
    visible = _Visible.in_checkout(root) if checkout else _Visible()
    repo_root = checkout or root  # Outside git, the folder itself counts as the repository.
    repo = printable(repo_root.name)
    for file in _walk(root, prefix="", visible=visible, repo=repo, name_in_repo=0, out=out):
        is_in_nested_checkout = file.name_in_repo > 0
        yield file if is_in_nested_checkout else file._replace(above=_between(repo_root, root))


def written_by_codetune(folder: Path) -> str | None:
    """Return what kind of codetune's output a folder is, if any."""

    def has(*names: str) -> bool:
        return all((folder / name).exists() for name in names)

    if has(WORK) or has(MANIFEST, "tokenizer", "documents"):
        return "a shard folder"
    if has(METRICS, LOCK) or has(METRICS, f"final/{TRAITS}"):
        return "a training run"
    if has(ROUNDS, LOCK):
        return "a tuned model"
    if has(TRAITS, "tokenizer.json"):
        return "a model"
    return None


def named_file(path: Path, name: str) -> LocalFile:
    """Return a file that the user named, itself or by a glob."""
    file = LocalFile(str(path.absolute()), name, stamp_of(path.stat()), is_named=True)
    folder = path.parent.resolve()
    if not (checkout := checkout_of(folder)):
        return file
    return file._replace(
        repo=printable(checkout.name), name_in_repo=name.rfind("/") + 1, above=_between(checkout, folder)
    )


def _between(checkout: Path, folder: Path) -> str:
    return "".join(f"{printable(part)}/" for part in folder.relative_to(checkout).parts)


def printable(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, which Arrow cannot store."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


@dataclass(frozen=True)
class _Visible:
    """Which entries belong to a source: those that git lists, or outside git those that no .gitignore names."""

    listed: frozenset[str] | None = None  # Absolute paths, with the folders above them.
    rules: tuple[tuple[Path, pathspec.GitIgnoreSpec], ...] = ()

    @classmethod
    def in_checkout(cls, folder: Path) -> Self:
        paths = listed_by_git(folder)
        if paths is None:  # If the user named an ignored folder, the rules that hide all of it do not apply.
            return cls()
        listed = set()
        for path in paths:
            while path and path not in listed:
                listed.add(path)
                path = posixpath.dirname(path)
        return cls(frozenset(os.path.join(folder, path) for path in listed))  # noqa: PTH118 - as scandir joins.

    def with_gitignore_of(self, folder: Path) -> "_Visible":
        if self.listed is not None or not (folder / GITIGNORE).is_file():
            return self
        lines = (folder / GITIGNORE).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        spec = pathspec.GitIgnoreSpec.from_lines(filter(is_pattern, lines))
        return _Visible(rules=(*self.rules, (folder, spec)))

    def shows(self, path: str, is_folder: bool) -> bool:
        """Tell whether an entry belongs to the source. Outside git, the innermost .gitignore that names it decides."""
        if self.listed is not None:
            return path in self.listed
        for folder, spec in reversed(self.rules):
            inner = path[len(str(folder)) + 1 :]
            is_ignored = spec.check_file(f"{inner}/" if is_folder else inner).include
            if is_ignored is not None:
                return not is_ignored
        return True


def _walk(
    folder: Path, prefix: str, visible: _Visible, repo: str, name_in_repo: int, out: Path | None
) -> Iterator[LocalFile]:
    """Yield the visible files under `folder`, but not those in `out`. `prefix` opens their names: "" or like "a/b/".

    `repo` names the repository that holds the folder, and `name_in_repo` is the length of that repository's prefix.
    """
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    if prefix and (folder == out or "pyvenv.cfg" in entries or written_by_codetune(folder)):
        return
    if prefix and ".git" in entries:
        visible = _Visible.in_checkout(folder)
        repo = prefix.rstrip("/")
        name_in_repo = len(prefix)
    visible = visible.with_gitignore_of(folder)
    for name, entry in sorted(entries.items()):
        is_folder = entry.is_dir(follow_symlinks=False)
        if name.startswith(".") or name == "__pycache__" or not visible.shows(entry.path, is_folder):
            continue
        if is_folder:
            yield from _walk(
                Path(entry.path), f"{prefix}{printable(name)}/", visible, repo, name_in_repo, out
            )
        elif _is_file(entry):
            yield LocalFile(entry.path, prefix + printable(name), stamp_of(entry.stat()), repo, name_in_repo)


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError:  # A link that leads back to itself, or to where we may not look.
        return False


def is_pattern(line: str) -> bool:
    """Tell whether a line is a valid .gitignore pattern. Git passes over one that is not."""
    try:
        pathspec.GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
