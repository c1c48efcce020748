"""Asks git which files a checkout has, and where it came from."""

import json
import os
import re
import subprocess
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.network import redact_url

_LONGEST_LICENSE = 100  # Characters that are kept of a licence's name or first line.
_REMOTE = re.compile(r"(?:(?!file:)[\w+]+://[^/]+/|[^/:]{2,}:(?!//))/?(.+?)(?:\.git)?/?")
LICENSE_FILE = re.compile(r"(?:(?:UN)?LICEN[CS]E|COPYING)(?:[.-]\w+)*", re.IGNORECASE)


def checkout_of(folder: Path) -> Path | None:
    """Return the root of the git checkout in which a folder lies."""
    return next((place for place in (folder, *folder.parents) if (place / ".git").exists()), None)


def listed_by_git(folder: Path) -> list[str] | None:
    """Return the paths under a folder that git tracks or would offer to.

    A submodule or another nested checkout is one entry. The result is None if git has no say in the folder, because it
    ignores every file there or because the checkout's .git leads nowhere, as in a copied submodule.
    """
    listing = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if b"not a git repository" in listing.stderr:
        return None
    if listing.returncode:
        complaint = " ".join(os.fsdecode(listing.stderr).split())
        raise CodetuneError(f"git cannot list the files in {folder}. It says: {complaint}")
    paths = paths_in(listing)
    if not _is_ignored(folder):
        return paths
    # The user named a folder that git ignores, so its files are added, unless most of them are tracked anyway.
    unhidden = _listed_as_its_own_checkout(folder)
    if 2 * len(paths) > len(unhidden):
        return paths
    return sorted({*paths, *unhidden}) or None


def _is_ignored(folder: Path) -> bool:
    if (folder / ".git").exists():
        return False
    return git(folder.parent, "check-ignore", "--no-index", "--quiet", f"./{folder.name}").returncode == 0


def _listed_as_its_own_checkout(folder: Path) -> list[str]:
    """List an ignored folder as if it were the checkout's root: a rule such as `*.log` still hides files in it."""
    checkout = checkout_of(folder) or folder
    rules = [above / ".gitignore" for above in reversed(folder.parents) if above.is_relative_to(checkout)]
    options = [f"--exclude-from={file}" for file in rules if file.is_file()]
    places = [f"--git-dir={_answer(folder, 'rev-parse', '--absolute-git-dir')}", f"--work-tree={folder}"]
    with tempfile.TemporaryDirectory() as temporary:
        empty_index = Path(temporary, "index")
        listing = git(
            folder, *places, "ls-files", "-z", "--others", "--exclude-standard", *options, index=empty_index
        )
    return paths_in(listing)


def paths_in(listing: subprocess.CompletedProcess[bytes]) -> list[str]:
    return [os.fsdecode(path).rstrip("/") for path in listing.stdout.split(b"\0") if path]


def origin_of(folder: Path) -> dict[str, str | None]:
    """Return a folder's repository, commit and licence, as far as they are known."""
    folder = folder.resolve()
    checkout = checkout_of(folder)
    # An ignored folder without tracked files is no part of the checkout around it.
    if checkout is None or (_is_ignored(folder) and not _answer(folder, "ls-files")):
        return {"license": _license_in(folder)}
    commit = _answer(folder, "rev-parse", "--verify", "--quiet", "HEAD")
    if commit and _answer(folder, "status", "--porcelain", "."):
        commit += ", with uncommitted changes"
    remote = _answer(folder, "remote", "get-url", "origin")
    is_address = remote and not Path(remote).is_absolute()
    places = [place for place in (folder, *folder.parents) if place.is_relative_to(checkout)]
    return {
        "repository": redact_url(remote) if is_address else checkout.name.encode(errors="replace").decode(),
        "commit": commit or None,
        "license": next(filter(None, map(_license_in, places)), None),  # The nearest.
    }


def remote_of(checkout: Path) -> str | None:
    """Return the `owner/name` that a checkout was cloned from, if that was a server."""
    found = _REMOTE.fullmatch(_answer(checkout, "config", "--get", "remote.origin.url"))
    return found[1] if found else None


def _license_in(folder: Path) -> str | None:
    """Return the licence that a package declares, or else the name and first line of its licence file."""
    for name, table in (("package.json", None), ("pyproject.toml", "project"), ("Cargo.toml", "package")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            text = (folder / name).read_text(encoding="utf-8-sig")
            declared = tomllib.loads(text)[table]["license"] if table else json.loads(text)["license"]
            return str(declared if isinstance(declared, str) else declared["text"])[:_LONGEST_LICENSE]
    for file in sorted(folder.iterdir()):
        if LICENSE_FILE.fullmatch(file.name) and file.is_file() and not file.is_symlink():
            text = file.read_text(encoding="utf-8-sig", errors="replace")
            first_line = text.strip().partition("\n")[0].strip()
            return f"see {file.name}: {first_line[:_LONGEST_LICENSE]}"
    return None


def _answer(folder: Path, *arguments: str) -> str:
    """Return what git prints, which is nothing if it fails."""
    return git(folder, *arguments).stdout.decode(errors="replace").strip()


def git(
    folder: Path, *arguments: str, given: bytes = b"", index: Path | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Run git in a folder, with `given` as its input and `index` as its index file. The caller checks for failure."""
    # The checkout's own settings could name a program to run as its monitor.
    command = ["git", "-c", "core.fsmonitor=false", "--no-optional-locks", *arguments]
    # Inside a git hook, these would point git at the hook's repository.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    environment["LC_ALL"] = "C"  # Callers match git's error messages in English.
    environment["GIT_NO_LAZY_FETCH"] = "1"  # A partial clone would reach for its server.
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    try:
        return subprocess.run(
            command, cwd=folder, env=environment, input=given, capture_output=True, check=False
        )
    except FileNotFoundError as error:
        raise CodetuneError(
            f"{folder} is in a git checkout, and only git knows which of its files are private. Install git."
        ) from error
