"""--include and --exclude, which are written as in .gitignore."""

import functools
from collections.abc import Callable

import pathspec

from codetune.errors import UsageError
from codetune.sources.settings import SourceSettings


@functools.cache
def patterns(lines: tuple[str, ...]) -> pathspec.GitIgnoreSpec:
    try:
        return pathspec.GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise UsageError(
            f"--include or --exclude has a bad pattern ({error}). Write it as in .gitignore."
        ) from error


def path_filter(settings: SourceSettings) -> Callable[[str], bool]:
    """Return a function that tells whether --include and --exclude let a path through."""
    include = patterns(settings.include)
    exclude = patterns(settings.exclude)
    return lambda path: (
        (not settings.include or include.match_file(path))
        and not (settings.exclude and exclude.match_file(path))
    )
