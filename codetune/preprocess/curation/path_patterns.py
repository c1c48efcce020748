"""The patterns of `remove --path`, and the form in which a manifest keeps them for later updates."""

import functools
import re

import pathspec

from codetune.errors import UsageError
from codetune.preprocess.curation.opt_outs import hash_of
from codetune.shards.manifest import LONGEST_PATTERN, MOST_PATTERNS, StoredPattern

_PLAIN_FOLDERS = re.compile(r"/?((?:[^*?/]+/)*)")


def is_pattern(name: str) -> bool:
    return re.search(r"[*?]|/$", name) is not None


def matches(pattern: str, repo: str | None, path: str | None) -> bool:
    """Tell whether a path matches a pattern as in .gitignore, which may also start with the repository's name."""
    # In the repository me/app, the pattern me/app/src/*.py is also tried as /src/*.py.
    inner = pattern.removeprefix(f"{repo}/") if repo else pattern
    lines = (pattern, f"/{inner}") if inner not in ("", pattern) else (pattern,)
    return path is not None and _compiled(lines).match_file(path)


def with_stored(earlier: list[StoredPattern], patterns: list[str]) -> list[StoredPattern]:
    """Return the `earlier` patterns and the new ones as stored: a/b/*.py as the hash of a/b/ and the rest, /*.py.

    A pattern that is nothing but folders is left out, because the folder's hash among the opt-outs covers it.
    """
    stored = list(earlier)
    for pattern in patterns:
        if len(pattern) > LONGEST_PATTERN:
            raise UsageError(
                f"--path takes patterns of up to {LONGEST_PATTERN} characters. Shorten {pattern:.40}."
            )
        found = _PLAIN_FOLDERS.match(pattern)
        assert found
        folders = found[1]
        if not folders:
            stored.append(StoredPattern(start=None, rest=pattern))
        elif rest := pattern[found.end() :]:
            stored.append(StoredPattern(start=hash_of("start", folders), rest=f"/{rest}"))
    if len(set(stored)) > MOST_PATTERNS:
        raise UsageError(
            f"A folder keeps up to {MOST_PATTERNS:,} patterns. Name the files in a --list instead."
        )
    return list(dict.fromkeys(stored))


def matches_stored(patterns: list[StoredPattern], repo: str | None, path: str | None) -> bool:
    """Tell whether a path, with or without its repository before it, matches one of a manifest's patterns."""
    if not (path and patterns):
        return False
    # a/b/c.py gives {None: "a/b/c.py", hash of a/: "b/c.py", hash of a/b/: "c.py"}. A pattern's `start` is the key.
    rests: dict[str | None, str] = {None: path}
    for name in (path, f"{repo}/{path}"):
        for slash in re.finditer("/", name):
            rests[hash_of("start", name[: slash.end()])] = name[slash.end() :]
    return any(
        pattern.start in rests and _compiled((pattern.rest,)).match_file(rests[pattern.start])
        for pattern in patterns
    )


@functools.cache
def _compiled(lines: tuple[str, ...]) -> pathspec.GitIgnoreSpec:
    """Compile .gitignore lines, but with brackets, backslashes, ! and # as plain characters: pages/[id].tsx."""
    return pathspec.GitIgnoreSpec.from_lines(re.sub(r"[][\\!#]", r"\\\g<0>", line) for line in lines)
