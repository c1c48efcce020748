"""Asks git what the newest commits did to a folder. A branch counts at its merge, and paths count from the folder."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from codetune.sources.checkouts import checkout_of, git, paths_in

_MOST_COMMITS = 1000
_COMMITS_FOR_REVERTS = 200
_AGE_OF_UNCOMMITTED = -1  # Newer than the last commit, whose age is 0.
_SUBMODULE_MODE = "160000"
# The checkout's own settings could name programs to run, or hide what a merge brought.
_LOG = ["log", "--no-show-signature", "--no-ext-diff", "--no-textconv", "--no-color"]
_LOG += ["--first-parent", "--diff-merges=first-parent", "--no-renames"]


class PartialCloneError(Exception):
    """The clone lacks a file's earlier version."""


def commits_of(folder: Path) -> list[str]:
    """Return the commits that changed a folder, the newest first. Without git there are none."""
    if checkout_of(folder.resolve()) is None:
        return []
    listing = git(folder, "rev-list", "--first-parent", f"--max-count={_MOST_COMMITS}", "HEAD", "--", ".")
    return listing.stdout.decode().split()


def ages_of(folder: Path) -> dict[str, int]:
    """Return for each path how many commits ago it last changed. An edit that is not committed counts as -1."""
    if checkout_of(folder.resolve()) is None:
        return {}
    ages = dict.fromkeys(_uncommitted(folder), _AGE_OF_UNCOMMITTED)
    shape = ["--relative", "--name-only", "-z", "--format=%x01"]
    log = git(folder, *_LOG, f"--max-count={_MOST_COMMITS}", *shape)
    commits = os.fsdecode(log.stdout).split("\x01")[1:]  # The format opens each commit with this character.
    for age, commit in enumerate(commits):
        for path in commit.strip("\n\0").split("\0"):
            ages.setdefault(path, age)
    return ages


def versions_at(folder: Path, commit: str, is_wanted: Callable[[str], bool]) -> dict[str, str]:
    """Return, for each wanted file that has changed since a commit, its text at that commit, or "" if it is new.

    Files that were deleted elsewhere in the checkout count too, since they may have been moved into the folder.
    """
    root = str(checkout_of(folder.resolve()))
    then = _blobs(paths_in(git(folder, "ls-tree", "-r", "-z", commit, "--", root)), id_field=2)
    now = _blobs(paths_in(git(folder, "ls-files", "--stage", "-z", "--", ":/")), id_field=1)
    changed = {path for path in then.keys() | now.keys() if then.get(path) != now.get(path)}
    changed -= {path for path in now if path.startswith("../")}  # These still exist outside the folder.
    paths = sorted(filter(is_wanted, changed.union(_uncommitted(folder))))
    known = [path for path in paths if path in then]
    texts = _contents(folder, [then[path] for path in known])
    return dict.fromkeys(paths, "") | dict(zip(known, texts, strict=True))


def replaced_until(folder: Path, commit: str, extensions: Iterable[str]) -> list[str]:
    """Return the passages that a commit and those before it deleted or replaced, each with the lines around it."""
    shape = [f"--max-count={_COMMITS_FOR_REVERTS}", "--unified=3", "--format=", "--diff-filter=MD"]
    patterns = [f"*{extension}" for extension in extensions]
    log = git(folder, *_LOG, *shape, commit, "--", *patterns)
    passages = []
    for hunk in log.stdout.decode(errors="replace").split("\n@@ ")[1:]:
        lines = hunk.partition("\ndiff --git ")[0].split("\n")[1:]
        if any(line.startswith("-") for line in lines):
            passages.append("\n".join(line[1:] for line in lines if not line.startswith(("+", "\\"))))
    return passages


def _uncommitted(folder: Path) -> list[str]:
    return paths_in(git(folder, "ls-files", "-z", "--others", "--modified", "--exclude-standard"))


def _blobs(entries: list[str], id_field: int) -> dict[str, str]:
    """Return the id of each file in one of git's listings. A submodule is no file."""
    parts = (entry.partition("\t") for entry in entries if not entry.startswith(_SUBMODULE_MODE))
    return {path: details.split()[id_field] for details, _, path in parts}


def _contents(folder: Path, blobs: list[str]) -> list[str]:
    """Return each blob's text. git prints a line `id type size`, the content and a newline, or else `id missing`."""
    asked = "".join(f"{blob}\n" for blob in blobs).encode()
    output = git(folder, "cat-file", "--batch", given=asked).stdout
    texts = []
    place = 0
    for _ in blobs:
        start = output.find(b"\n", place) + 1
        size = output[place:start].rpartition(b" ")[2].strip()
        if not size.isdigit():
            raise PartialCloneError
        texts.append(output[start : start + int(size)].decode("utf-8-sig", errors="replace"))
        place = start + int(size) + 1
    return texts
