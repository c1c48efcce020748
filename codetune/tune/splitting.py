"""Splits a checkout into the test, which is what the newest commits added, and the older code that may be used."""

import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from codetune.draws import draw
from codetune.evaluate.gaps import GAPS_IN_A_FILE, Gap, SourceFile, cut_gaps
from codetune.preprocess.curation.contamination import HeldOut, runs_of
from codetune.preprocess.dedup.known import text_key
from codetune.preprocess.dedup.minhash import NearSet, shingles_of, signatures_of
from codetune.retrieval.checkout import path_in_repository
from codetune.retrieval.windows import CodeFile
from codetune.sources import history
from codetune.sources.document import Document
from codetune.sources.languages import code_languages, language_of_path
from codetune.tune.novelty import COPIED, MOVED, Runs, changes_between, without_lines

log = logging.getLogger(__name__)

Added = dict[str, frozenset[int]]  # The numbers of some lines, by their file's path in the folder.

FEWEST_FILES = 4  # With fewer, the intervals would be too wide to say anything.
_LARGEST_SHARE = 0.2  # Of the characters.
_MARGIN = 1.5  # Some of the added lines will turn out to be comments, or not to be new.
_SHORTEST_FILE = 400  # A shorter one, such as an __init__.py that only imports, says little of a model.


@dataclass(frozen=True)
class Replay:
    """The lines of the test, and the older code that training and retrieval may use."""

    gaps: list[Gap]
    older: list[Document]  # Without any line that is held out.
    since: str | None = None  # The commit after which the test was added. None if whole files were drawn.

    @functools.cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(gap.path) for gap in self.gaps))


def split(
    folder: Path, documents: list[Document], trained: list[str], count: int, oldest: str | None
) -> Replay:
    """Return a test of up to `count` lines that are in none of the `trained` texts.

    They are the newest lines, from no further back than the commit `oldest` if that is given. If too few files have
    such lines, whole files are drawn.
    """
    commits = history.commits_of(folder)
    if oldest in commits:
        commits = commits[: commits.index(oldest) + 1]
    age, added = _newest_lines(folder, documents, commits, count)
    if added:
        added = _not_restored_or_copied(added, documents, folder, commits[age])
        added = _untrained(added, documents, trained)
        newest = _split_at(added, documents, count, is_replayed=True)
        if len(newest.paths) >= FEWEST_FILES:
            return replace(newest, since=commits[age])
    return _split_by_files(documents, trained, count)


def _not_restored_or_copied(added: Added, documents: list[Document], folder: Path, commit: str) -> Added:
    """Drop the added lines that bring back code deleted up to `commit`, or that copy the older code."""
    extensions = {PurePosixPath(path).suffix for path in added}
    reverted = Runs(history.replaced_until(folder, commit, sorted(extensions)), MOVED)
    added = _outside(reverted, added, documents)
    copied = Runs(_texts(_without(added, documents)), COPIED)
    return _outside(copied, added, documents)


def _split_by_files(documents: list[Document], trained: list[str], count: int) -> Replay:
    """Hold out whole files as the test, and keep copies of them out of the older code."""
    drawn = _drawn_files(documents, set(trained), count)
    whole = {document.location: frozenset(range(document.text.count("\n") + 1)) for document in drawn}
    without_copies = [*drawn, *apart_from(drawn, documents)] if drawn else documents
    return _split_at(_untrained(whole, without_copies, trained), without_copies, count, is_replayed=False)


def apart_from(held_out: list[Document], documents: list[Document]) -> list[Document]:
    """Return the documents without the `held_out` ones and their copies, which are found as by --decontaminate."""
    shingles = [shingles_of(document.text) for document in held_out]
    keys = np.array([text_key(str(document.content_hash)) for document in held_out], np.uint64)
    index = HeldOut(np.sort(keys), NearSet.of(signatures_of(shingles)), np.sort(runs_of(shingles)))
    return [
        document
        for document, is_found in zip(documents, index.found_in(documents), strict=True)
        if not is_found
    ]


def _newest_lines(
    folder: Path, documents: list[Document], commits: list[str], count: int
) -> tuple[int, Added]:
    """Return an index into `commits`, newest first, and the lines added since that commit, except moved ones.

    The search goes back until the lines suffice for a test of `count` gaps, or would be too much of the code.
    """
    texts = {document.location: document.text for document in documents}
    room = _LARGEST_SHARE * sum(map(len, texts.values()))
    found: tuple[int, Added] = (0, {})
    for age in _ages_to_try(len(commits)):
        try:
            versions = history.versions_at(folder, commits[age], _is_code)
        except history.PartialCloneError:
            log.warning(
                "This partial clone lacks older versions of its files. A full clone gives a better test."
            )
            break
        changes = {path: changes_between(old, texts.get(path, "")) for path, old in versions.items()}
        deleted = Runs((passage for _, passages in changes.values() for passage in passages), MOVED)
        inserted = {path: numbers for path, (numbers, _) in changes.items()}
        added = _outside(deleted, inserted, documents)
        size = sum(
            len(texts[path]) - len(without_lines(texts[path], numbers)) for path, numbers in added.items()
        )
        if size > room:
            break
        found = (age, added)
        full_files = sum(len(numbers) >= _MARGIN * GAPS_IN_A_FILE for numbers in added.values())
        if full_files >= _files_for(count):
            break
    return found


def _files_for(lines: int) -> int:
    return max(math.ceil(lines / GAPS_IN_A_FILE), 2 * FEWEST_FILES)


def _ages_to_try(commits: int) -> Iterator[int]:
    """Yield indices of commits: each of the newest, then older ones in growing steps, and last the oldest."""
    age = 0
    while age < commits - 1:
        yield age
        age += max(age // 3, 1)
    if commits:
        yield commits - 1


def _drawn_files(documents: list[Document], trained: set[str], count: int) -> list[Document]:
    """Pick untrained files for `count` gaps, by a hash of their paths. Skip short ones, and any too large."""
    room = _LARGEST_SHARE * sum(document.characters for document in documents)
    drawn = []
    for document in sorted(documents, key=lambda document: draw(0, "validation", document.location.encode())):
        if _SHORTEST_FILE <= document.characters <= room and document.text not in trained:
            drawn.append(document)
            room -= document.characters
    return drawn[: _files_for(count)]


def _untrained(added: Added, documents: list[Document], trained: list[str]) -> Added:
    """Drop the added lines that the `trained` texts have. A match that is also in the older code does not count."""
    if not trained:
        return added
    runs = Runs(trained, MOVED)
    runs.remove(Runs(_texts(_without(added, documents)), MOVED))
    return _outside(runs, added, documents)


def _outside(runs: Runs, added: Added, documents: list[Document]) -> Added:
    """Return the added lines that the runs do not wholly cover."""
    outside = {
        document.location: runs.lines_outside(document.text, added[document.location])
        for document in documents
        if document.location in added
    }
    return {path: numbers for path, numbers in outside.items() if numbers}


def _without(added: Added, documents: list[Document]) -> list[Document]:
    """Return the documents without the added lines, and drop those of which nothing is left."""
    older = [
        replace(document, text=without_lines(document.text, added[document.location]))
        if document.location in added
        else document
        for document in documents
    ]
    return [document for document in older if document.text.strip()]


def _split_at(added: Added, documents: list[Document], count: int, is_replayed: bool) -> Replay:
    """Hold out all the added lines, and make up to `count` of them gaps, which retrieve only from the other lines.

    With `is_replayed`, added lines below a gap are hidden too, as if they were not yet written.
    """
    older = _without(added, documents)
    repository = tuple(CodeFile(path_in_repository(document), document.text) for document in older)
    files = [
        replace(
            SourceFile.of(document),
            path=path_in_repository(document),
            to_type=added[document.location],
            is_replayed=is_replayed,
        )
        for document in documents
        if document.location in added
    ]
    gaps = [replace(gap, repository=repository) for gap in cut_gaps(files, count, seed=0)]
    return Replay(gaps, older)


def _texts(documents: list[Document]) -> Iterator[str]:
    return (document.text for document in documents)


def _is_code(path: str) -> bool:
    return language_of_path(path) in code_languages()
