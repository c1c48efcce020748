import pathspec
import pytest

from codetune.sources.patterns import matcher, pattern_for, spelled_path

PATHS = [
    "a.py",
    "My App/a b.py",
    "pages/[id].tsx",
    "a*b?.py",
    "back\\slash.py",
    "ends in a space ",
    "tab\t.py",
]


@pytest.mark.parametrize("path", PATHS)
def test_the_pattern_for_a_path_is_looked_up_and_matches_what_git_would(path):
    pattern = pattern_for(path)
    assert spelled_path(pattern) == path  # Or thousands of them would each be tried on every path.
    reference = pathspec.GitIgnoreSpec.from_lines([pattern])
    assert list(filter(matcher((pattern,)), PATHS)) == list(filter(reference.match_file, PATHS)) == [path]
