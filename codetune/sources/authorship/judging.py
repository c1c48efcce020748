"""Decides which files of a folder are left out unread. `preprocess`, retrieval and `tune` all ask here.

The user's word counts most, then the repository's own marks, then what codetune infers.
"""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from codetune.sources.authorship import reasons
from codetune.sources.authorship.marks import Attributes, Marks
from codetune.sources.authorship.names import reasons_in_path
from codetune.sources.authorship.vendored import vendored_places
from codetune.sources.checkouts import checkout_of
from codetune.sources.languages import PROGRAMMING_LANGUAGES, among, code_languages, language_of_path
from codetune.sources.patterns import matcher, spelled_path
from codetune.sources.settings import SourceSettings
from codetune.sources.walking import LocalFile

# The endings of a built file, and of the sources that it is compiled from.
_COMPILED_FROM = {
    ".css": (".scss", ".sass", ".less", ".styl"),
    ".js": (".ts", ".tsx", ".coffee"),
    ".html": (".md", ".rst"),
    ".html-fragment": (".md",),
    ".c": (".pyx",),
    ".cpp": (".pyx",),
}
_COMMON_STEMS = ("index", "style", "styles", "main", "global", "globals", "app")
_ANY_FILE_OF_A_TYPE = re.compile(r"\*+(?:\.[^.]+)?")


def judged(files: list[LocalFile], root: Path, settings: SourceSettings, glob: str = "") -> list[LocalFile]:
    """Return the files of `root` with `left_out` and `waived` filled in. `glob` is the pattern that chose them, if any.

    `left_out` is the first reason against a file that is not overruled. `waived` has the reasons that the user's
    options or .gitattributes overrule, for the later check of the file's text.
    """
    root = root.resolve()
    attributes = Attributes(checkout_of(root) or root)
    marks = [attributes.marks_of(file.path) for file in files]
    if all(mark.reasons for mark in marks):  # The user chose a wholly marked folder, so ignore the marks.
        marks = [Marks(reasons=[], cleared=set())] * len(files)
    vendored = vendored_places(files, root)
    compiled = set(_compiled(files))
    asked = _Asked(settings, glob)
    has_code = any(language_of_path(file.name) in PROGRAMMING_LANGUAGES for file in files)

    result = []
    for file, mark in zip(files, marks, strict=True):
        inferred = [reasons.VENDORED] if file.name in vendored else []
        inferred += reasons_in_path(file.name[file.name_in_repo :])
        if file.name in compiled:
            inferred.append(reasons.BUILT)
        waived = asked.waived_for(file.name, vendored.get(file.name))
        if not has_code and language_of_path(file.name) == "text":  # A corpus of prose.
            waived |= reasons.OF_FILE_TYPES
        found = [*mark.reasons, *(reason for reason in inferred if reason not in mark.cleared)]
        left_out = next((reason for reason in found if reason not in waived), None)
        result.append(file._replace(left_out=left_out, waived=waived | mark.cleared))
    return result


def _compiled(files: list[LocalFile]) -> Iterator[str]:
    """Yield the names of the files that seem compiled from another, as a.js does if a.ts lies beside it."""
    names = {file.name for file in files}
    stylesheet_sizes = defaultdict(list)
    for file in files:
        if file.name.endswith(_COMPILED_FROM[".css"]):
            stylesheet_sizes[Path(file.name).stem].append(file.size)
    for file in files:
        start, ending = posixpath.splitext(file.name)
        stem = posixpath.basename(start)
        has_source_beside = any(start + source in names for source in _COMPILED_FROM.get(ending, ()))
        # A stylesheet's source may lie in any folder, if the name is distinctive and the source is smaller.
        is_distinctive = ending == ".css" and stem not in _COMMON_STEMS
        if has_source_beside or (is_distinctive and any(size < file.size for size in stylesheet_sizes[stem])):
            yield file.name


class _Asked:
    """Which files the user has asked for, so that they are kept whatever they seem to be.

    A pattern such as `*.go` or `src/` only narrows the choice. To bring a file back, it must name what the file would
    be dropped for: the file itself, its vendored folder, or for data and assets its type.
    """

    def __init__(self, settings: SourceSettings, glob: str) -> None:
        self._languages = settings.languages
        self._for_all = frozenset([reasons.GENERATED] if settings.keep_generated else [])
        if settings.filters == "none":
            self._for_all = reasons.ALL - {reasons.DATA}
        patterns = [
            pattern for pattern in (*settings.include, glob) if pattern and not pattern.startswith("!")
        ]
        self._paths = set(map(spelled_path, patterns))
        self._patterns = [pattern for pattern in patterns if not spelled_path(pattern)]
        self._patterns_naming = functools.cache(self._find_patterns_naming)

    def waived_for(self, name: str, vendored_folder: str | None) -> frozenset[str]:
        """Return the reasons against a file that the user's options overrule. It lies in `vendored_folder`, if any."""
        waived = self._for_all
        if name in self._paths:
            return reasons.ALL
        # --language asks for this type of data or prose.
        if (
            self._languages
            and among(self._languages, None, name)
            and language_of_path(name) not in code_languages()
        ):
            waived |= reasons.OF_FILE_TYPES
        if vendored_folder and matcher(self._patterns_naming(posixpath.basename(vendored_folder)))(name):
            waived |= {reasons.VENDORED}
        for pattern in self._patterns:
            last_part = posixpath.basename(pattern)
            if not last_part or not matcher((pattern,))(name):
                continue
            if not matcher((last_part,))(posixpath.basename(name)):  # It matches a parent folder only.
                continue
            if not _ANY_FILE_OF_A_TYPE.fullmatch(last_part):  # `api_*.go`, as opposed to `*.go`.
                return reasons.ALL
            if pattern == "*" or ("." in last_part and language_of_path(name) not in PROGRAMMING_LANGUAGES):
                waived |= reasons.OF_FILE_TYPES
        return waived

    def _find_patterns_naming(self, folder: str) -> tuple[str, ...]:
        patterns = [*self._patterns, *(f"/{path}" for path in self._paths if path)]
        return tuple(pattern for pattern in patterns if folder in pattern.split("/"))
