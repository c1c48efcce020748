"""The names by which a document opts out, for `remove` and for --without alike."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from codetune.errors import CodetuneError
from codetune.preprocess.document import Document
from codetune.preprocess.sources.decoding import guess_encoding
from codetune.preprocess.sources.walking import printable

OPTED_OUT = "opted_out"

_ADDRESS = r"^(?:\w+://[^/]+/|\w+@[^:]+:|(?:www\.)?\w+\.(?:com|org|co)/)|(?:\.git|/\*|/(?:-/)?tree/.*)?/?$"
_DEEPEST = 4  # Parts of a name that are matched alone: an owner, a repository, a checkout inside it.
_MOST_HASHES = 1_500_000  # They go into the manifest, whose size has a limit.


def read_list(file: Path) -> list[str]:
    content = file.read_bytes()
    lines = content.decode(guess_encoding(content), "replace").removeprefix("\ufeff").splitlines()
    return [name for line in lines if (name := re.sub(r"(?:^|\s)#.*", "", line).strip().strip('"'))]


def wanted_values(
    repos: Iterable[str], paths: Iterable[str], hashes: Iterable[str]
) -> dict[str, dict[str, str]]:
    """For each kind of name, the values that match and the names that they were asked by."""
    return {
        "repo": {printable(re.sub(_ADDRESS, "", name.strip().lower())): name for name in repos},
        "path": {printable(name): name for name in paths},
        "hash": {printable(name.lower()): name for name in hashes},
    }


def names_of(ledger: pa.Table) -> Iterator[tuple[str, pa.ChunkedArray]]:
    repos = pc.replace_substring_regex(pc.utf8_lower(ledger["repo"]), _ADDRESS, "")
    yield "repo", repos
    for parts in range(_DEEPEST):
        yield "repo", pc.replace_substring_regex(repos, f"^((?:[^/]*/){{{parts}}}[^/]*)/.*", r"\1")
    yield "path", ledger["path"]
    yield "path", pc.binary_join_element_wise(ledger["repo"], ledger["path"], "/")
    yield "hash", ledger["content_hash"]


def hashed_list(file: Path | None, inherited: Iterable[str]) -> list[str]:
    """What a manifest keeps of --without, so that later folders honour it and none spells out who asked."""
    names = read_list(file) if file else []
    wanted = wanted_values(names, names, (name for name in names if len(name) == 64))
    hashes = {*inherited, *(_hashed(kind, value) for kind, values in wanted.items() for value in values)}
    if len(hashes) > _MOST_HASHES:
        raise CodetuneError(
            f"{file} has too many names; the limit is {_MOST_HASHES // 3:,}. Name owners instead."
        )
    return sorted(hashes)


def drop_opted_out(documents: list[Document], hashes: frozenset[str]) -> None:
    """As after `remove`, the ledger does not name them."""
    # A list that was written for an older folder has paths that count from the source, not from the checkout.
    named = [(one, path) for one in documents for path in {one.path, one.path_in_source or one.path}]
    rows = [{"repo": one.repo, "path": path, "content_hash": one.content_hash} for one, path in named]
    table = pa.Table.from_pylist(
        rows, pa.schema(dict.fromkeys(("repo", "path", "content_hash"), pa.string()))
    )
    for kind, values in names_of(table):
        values = values.to_pylist()
        listed = {value for value in set(values) if value and _hashed(kind, value) in hashes}
        for document in (one for (one, _), value in zip(named, values, strict=True) if value in listed):
            document.dropped, document.location = OPTED_OUT, ""
            document.repo = document.path = document.content_hash = document.guessed_encoding = None


def _hashed(kind: str, value: str) -> str:
    return hashlib.sha256(f"{kind} {value}".encode()).hexdigest()[:16]
