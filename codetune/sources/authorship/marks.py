"""A repository's own marks: Linguist's attributes in its .gitattributes files."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import pathspec

from codetune.sources.authorship.reasons import ASSET, BUILT, DATA, GENERATED, VENDORED
from codetune.sources.walking import is_pattern

_LINE = re.compile(r'\s*(?:"([^"]+)"|([^\s#]\S*))\s(.*)')
_ATTRIBUTE = re.compile(r"(?<!\S)([-!]?)linguist-(vendored|generated|detectable)(?:=(\S*))?(?!\S)")
# What a file is cleared of by an attribute with a value. To Linguist, a built file or a test's input is vendored.
_CLEARED = {
    ("vendored", False): {VENDORED, BUILT, DATA},
    ("generated", False): {GENERATED, BUILT, ASSET},
    ("detectable", True): {DATA, ASSET},
}


class Marks(NamedTuple):
    reasons: list[str]  # To leave the file out.
    cleared: set[str]  # The reasons that the repository says do not apply.


class _Rule(NamedTuple):
    folder: str
    pattern: pathspec.GitIgnoreSpec
    values: dict[str, bool | None]


class Attributes:
    """The rules for the files under one folder. Git is not asked, since a downloaded archive has the same marks."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._rules_for = functools.cache(self._read_rules)
        self._git_info_rules = _rules_in(root / ".git/info/attributes", root)

    def marks_of(self, path: str) -> Marks:
        """Return the marks of the file at an absolute path. For each attribute, the last matching rule wins."""
        values: dict[str, bool | None] = {}
        for rule in (*self._rules_for(path.rpartition("/")[0]), *self._git_info_rules):
            if rule.pattern.match_file(path.removeprefix(f"{rule.folder}/")):
                values |= rule.values
        marks = Marks([reason for reason in (VENDORED, GENERATED) if values.get(reason)], set())
        for (attribute, value), cleared in _CLEARED.items():
            if values.get(attribute) == value:
                marks.cleared.update(cleared)
        return marks

    def _read_rules(self, name: str) -> list[_Rule]:
        """Return the rules that hold in the folder `name`, the outermost first, since a later rule wins."""
        folder = Path(name)
        own = _rules_in(folder / ".gitattributes", folder)
        is_top = folder in (self._root, folder.parent) or (folder / ".git").exists()
        return own if is_top else self._rules_for(str(folder.parent)) + own


def _rules_in(file: Path, folder: Path) -> list[_Rule]:
    """Return the lines of an attributes file that set any of Linguist's attributes."""
    if not file.is_file():
        return []
    rules = []
    for line in filter(None, map(_LINE.match, file.read_text("utf-8-sig", "replace").splitlines())):
        quoted_pattern, bare_pattern, attributes = line.groups()
        pattern = quoted_pattern or bare_pattern
        values = {name: _value(sign, text) for sign, name, text in _ATTRIBUTE.findall(attributes)}
        if values and is_pattern(pattern):
            # To git, `vendor/*` ends at that folder's own files. People who write it mean all of them.
            recursive = re.sub(r"/\*$", "/**", pattern)
            rules.append(_Rule(str(folder), pathspec.GitIgnoreSpec.from_lines([recursive]), values))
    return rules


def _value(sign: str, text: str) -> bool | None:
    """Return an attribute's value. `!` takes back what an earlier line has said."""
    if sign == "!":
        return None
    return sign != "-" and text.lower() != "false"
