"""The names by which a document opts out, for `remove` and for --without alike."""

import functools
import hashlib
import json
import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from codetune.errors import CodetuneError
from codetune.models.trained_on import surest_name
from codetune.sources.document import Document
from codetune.sources.walking import printable

log = logging.getLogger(__name__)

OPTED_OUT = "opted_out"

_HOST = r"(?:\w+://[^/]+/|\w+@[^:]+:|(?:www\.)?\w+\.(?:com|org|co)/)"
# Each turns an address into `owner/name`, in Python's and in Arrow's regular expressions alike.
_ADDRESS_STEPS = (
    (rf"^({_HOST}[^/]+/[^/]+(?:/[^/]+)*?)(?:/-)?/(?:tree|blob)/.+", r"\1"),  # A page of a branch.
    (rf"^{_HOST}", ""),
    (r"(?:\.git|/\*)?/?$", ""),
)
_DEEPEST = 4  # Parts of a name that are matched alone: an owner, a repository, a checkout inside it.
_DEEPEST_FOLDER = 8  # Parts of a folder's name.
_MOST_HASHES = 1_500_000  # They go into the manifest, whose size has a limit.
_SHA256_DIGITS = 64
_NAMES = pa.schema({"repo": pa.string(), "path": pa.string(), "content_hash": pa.string()})


def read_list(file: Path) -> list[str]:
    """Return the names in a file, one from each line, without `#` comments and surrounding quotes."""
    content = file.read_bytes()
    try:
        lines = content.decode(json.detect_encoding(content)).splitlines()
    except UnicodeError as error:
        raise CodetuneError(
            f"{file} is not Unicode, so its names could be misread. Save it as UTF-8."
        ) from error
    names = [re.sub(r"(?:^|\s)#.*", "", line).strip().strip('"') for line in lines]
    return [name for name in names if name]


def wanted_values(
    repos: Iterable[str], paths: Iterable[str], hashes: Iterable[str]
) -> dict[str, dict[str, str]]:
    """Map each kind's normalised values to the names as given: {"repo": {"me/app": "github.com/Me/App"}, ...}."""
    return {
        "repo": {printable(_repository_of(name)): name for name in repos},
        "path": {printable(name): name for name in paths},
        "hash": {printable(name.lower()): name for name in hashes if len(name) == _SHA256_DIGITS},
    }


def _repository_of(address: str) -> str:
    name = address.strip().lower()
    for pattern, replacement in _ADDRESS_STEPS:
        name = re.sub(pattern, replacement, name)
    return name


def names_of(documents: pa.Table) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Yield each form of name that an opt-out may use, as its kind and a column with a value for each document.

    A kind comes several times: me/app is also matched as me, and its path a.py also as me/app/a.py.
    """
    repos = pc.utf8_lower(documents["repo"])
    for pattern, replacement in _ADDRESS_STEPS:
        repos = pc.replace_substring_regex(repos, pattern, replacement)
    yield "repo", repos
    for slashes in range(_DEEPEST):  # The name's first part alone, then its first two, and so on.
        yield "repo", pc.replace_substring_regex(repos, f"^((?:[^/]*/){{{slashes}}}[^/]*)/.*", r"\1")
    yield "path", documents["path"]
    yield "path", pc.binary_join_element_wise(documents["repo"], documents["path"], "/")
    yield "hash", documents["content_hash"]


def hashed(wanted: dict[str, dict[str, str]]) -> set[str]:
    """Return what a manifest keeps of opt-outs, so that later folders honour them and none spells out who asked."""
    return {hash_of(kind, value) for kind, values in wanted.items() for value in values}


def hashed_folders(names: Iterable[str]) -> set[str]:
    """Return the hashes of the folders among the names, which are those that end with a slash."""
    folders = {hash_of("folder", name.strip("/")) for name in names if name.endswith("/")}
    if folders:
        folders.add(_HAS_FOLDERS)
    return folders


def hash_of(kind: str, value: str) -> str:
    return hashlib.sha256(f"{kind} {value}".encode()).hexdigest()[:16]


# A hash does not show that it is a folder's. Without this mark among them, no document's folders need to be checked.
_HAS_FOLDERS = hash_of("folder", "")


def within_limit(hashes: set[str]) -> list[str]:
    if len(hashes) > _MOST_HASHES:
        raise CodetuneError(
            f"There are too many opt-outs; the limit is {_MOST_HASHES // 3:,} names. Name owners instead."
        )
    return sorted(hashes)


def moved_paths(
    files: tuple[str, ...], listed: list[str], hashes: set[str], earlier_sources: set[str]
) -> dict[str, str]:
    """Find the `files` that opted out under a shorter path, and return each with the name that opted out.

    `app/a.py` is found if `app` is among `earlier_sources`, and the opt-outs' `hashes` have the path `a.py` or the
    repository `app`. It is also found if the user has `listed` `a.py`, and no file has exactly that path.
    """
    unmatched = set(listed) - set(files)
    moved = {}
    for file in files:
        parts = file.split("/")
        for depth in range(1, len(parts)):
            inner = "/".join(parts[depth:])
            folder = parts[depth - 1]
            was_a_source = folder in earlier_sources
            path_opted_out = was_a_source and hash_of("path", inner) in hashes
            if was_a_source and hash_of("repo", folder.lower()) in hashes:
                moved[file] = folder
            elif inner in unmatched or path_opted_out:
                log.info("%s is left out, because %s has opted out.", file, inner)
                moved[file] = inner
    return moved


def drop_opted_out(
    documents: list[Document],
    hashes: frozenset[str],
    matches_a_pattern: Callable[[str | None, str | None], bool],
) -> None:
    """Drop each document that has a name or a folder among the `hashes`, or for which `matches_a_pattern` holds.

    `matches_a_pattern` takes a repository and a path. A document is checked under each such pair that it has.
    """
    row_documents = []
    rows = []  # One for each name of each document.
    for document in documents:
        names = {(document.repo, document.path), *document.other_names}
        if document.path_in_source:
            names.add((document.repo, document.path_in_source))
        for repo, path in names:
            row_documents.append(document)
            rows.append({"repo": repo, "path": path, "content_hash": document.content_hash})
    listed_folders = functools.cache(lambda folder: _listed_folders(folder, hashes))
    for document, row in zip(row_documents, rows, strict=True):
        if matches_a_pattern(row["repo"], row["path"]):
            _drop(document, hashes=[])
        folder = posixpath.dirname(f"{row['repo'] or ''}/{row['path'] or ''}")
        if _HAS_FOLDERS in hashes and listed_folders(folder):
            _drop(document, listed_folders(folder))
    for kind, column in names_of(pa.Table.from_pylist(rows, _NAMES)):
        values = column.to_pylist()
        listed = {value for value in set(values) if value and hash_of(kind, value) in hashes}
        for document, value in zip(row_documents, values, strict=True):
            if value in listed:
                _drop(document, [hash_of(kind, value)])


def _drop(document: Document, hashes: list[str]) -> None:
    """Drop a document, note the `hashes` that matched, and erase its names, so that the ledger does not show them."""
    if document.dropped != OPTED_OUT:  # Keep a hash, to recognise a model that was trained on the document.
        document.forgotten_name = surest_name(document.content_hash, document.repo, document.path)
    document.dropped = OPTED_OUT
    document.opted_out_by = (*document.opted_out_by, *hashes)
    document.location = ""
    document.repo = None
    document.path = None
    document.content_hash = None
    document.other_names = ()


def _listed_folders(folder: str, hashes: frozenset[str]) -> list[str]:
    """Return the opted-out `hashes` that match a part of `folder`. For a/b, those of a, a/b and b are tried.

    A part may begin at any depth, since the source in which it opted out may have had another root.
    """
    parts = [part for part in folder.split("/") if part]
    runs = (
        parts[start : start + length]
        for start in range(len(parts))
        for length in range(1, _DEEPEST_FOLDER + 1)
    )
    return sorted(hashes.intersection(hash_of("folder", "/".join(run)) for run in runs))
