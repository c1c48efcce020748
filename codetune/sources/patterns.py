"""--include, --exclude and --hold-out, which are written as in .gitignore."""

import functools
import itertools
import re
from collections.abc import Callable

import pathspec

from codetune.errors import UsageError
from codetune.sources.settings import SourceSettings

_SPELLED_OUT = re.compile(r"(?:/(?:[^\[\]*?\\/]|\\.)++)++(?<![^\\]\s)", re.DOTALL)


@functools.cache
def patterns(lines: tuple[str, ...]) -> pathspec.GitIgnoreSpec:
    try:
        return pathspec.GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise UsageError(
            f"--include, --exclude or --hold-out has a bad pattern ({error}). Write it as in .gitignore."
        ) from error


@functools.cache
def matcher(lines: tuple[str, ...]) -> Callable[[str], bool]:
    """Return a function that tells whether a path matches.

    Patterns that only spell out a path are looked up in a set, since a program may pass thousands.
    """
    if any(line.startswith("!") for line in lines):  # Then their order matters.
        return patterns(lines).match_file
    spelled_out = {f"/{path}" for path in map(spelled_path, lines) if path}
    others = patterns(tuple(line for line in lines if not spelled_path(line)))

    def matches(path: str) -> bool:
        path_and_parents = itertools.accumulate(f"/{part}" for part in path.split("/"))
        return not spelled_out.isdisjoint(path_and_parents) or others.match_file(path)

    return matches


def spelled_path(pattern: str) -> str | None:
    """Return the one path that a pattern spells out, or None if it can match others too."""
    return re.sub(r"\\(.)", r"\1", pattern[1:]) if _SPELLED_OUT.fullmatch(pattern) else None


def pattern_for(path: str) -> str:
    """Return the pattern that matches this very path."""
    return "/" + re.sub(r"[\[\]*?\\\s]", r"\\\g<0>", path)


def path_filter(settings: SourceSettings) -> Callable[[str], bool]:
    """Return a function that tells whether --include and --exclude let a path through."""
    is_included = matcher(settings.include)
    is_excluded = matcher(settings.exclude)
    return lambda path: (
        (not settings.include or is_included(path)) and not (settings.exclude and is_excluded(path))
    )
