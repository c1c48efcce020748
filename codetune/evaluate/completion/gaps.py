"""The gaps to complete: cut from a source or a folder's held-out files, or read in CrossCodeEval's layout."""

import functools
import itertools
import posixpath
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from codetune.encode.documents import StoredDocuments, is_folder
from codetune.encode.gaps import KINDS, lines_of
from codetune.errors import CodetuneError
from codetune.evaluate.bits_per_byte import source_documents
from codetune.models.trained_on import Names, names_of
from codetune.preprocess.imports import imports_of, resolve
from codetune.preprocess.languages import PYTHON, language_of_path
from codetune.preprocess.sources.datafile import format_of
from codetune.preprocess.sources.open import read_records
from codetune.progress import OnProgress
from codetune.spy import decode_leniently
from codetune.spy.grammar import depth_change
from codetune.spy.literals import lift

GAPS = 300

_LONGEST, _SHORTEST, _TRIES, _NEIGHBOURS = 160, 4, 50, 3
_PROSE = re.compile(r"#|//|/\*|\*|\"\"\"|'''")


@dataclass(frozen=True)
class Gap:
    kind: str
    repo: str | None
    path: str | None
    is_python: bool
    prefix: str
    middle: str
    suffix: str
    context: list[tuple[str, str]]  # Other files' paths and texts, the most related last.
    names: Names = ()


@dataclass(frozen=True)
class _File:
    repo: str | None
    path: str | None
    language: str | None
    content_hash: str | None
    text: Callable[[], str]
    is_target: bool = True


def read_gaps(name: str, count: int | None, seed: int, on_progress: OnProgress) -> list[Gap]:
    is_stored = is_folder(name)
    if not is_stored and format_of(name) == "json" and Path(name).is_file():
        records = read_records(name)
        if records and "groundtruth" in records[0]:
            return [_of_record(record, name) for record in records[:count]]
    files = _of_folder(name) if is_stored else _of_source(name, on_progress)
    if not (gaps := list(itertools.islice(_cut(files, count or GAPS, random.Random(seed)), count or GAPS))):
        raise CodetuneError(f"{name} has no line of code to leave out. Pass another --dataset.")
    return gaps


def bracket_depth(text: str, is_python: bool) -> int:
    """In other languages, braces are blocks."""
    if is_python:
        lifted = lift(text)
        return depth_change(lifted.skeleton) + bool(lifted.unclosed)
    bare = re.sub(r"""(["'])(?:\\.|[^\\\n])*?\1""", "", text)
    return sum(map(bare.count, "([")) - sum(map(bare.count, ")]"))


def _of_source(name: str, on_progress: OnProgress) -> list[_File]:
    return [
        _File(one.repo, one.path, one.language, one.content_hash, functools.partial(str, one.plain_text))
        for one in source_documents(name, None, on_progress)
    ]


def _of_folder(name: str) -> list[_File]:
    """Its held-out files, and as their context the other files of their repositories."""
    stored = StoredDocuments(name)
    if stored.manifest.kind != "code":
        raise CodetuneError(
            f"{stored.place} holds conversations, which have no gaps. Pass code as --dataset."
        )

    def text(record: dict[str, Any]) -> str:
        return (
            decode_leniently(stored.text(record)).python
            if "spy" in record["changes"]
            else stored.text(record)
        )

    records = list(stored.records(pc.field("split") == "validation"))
    if repos := sorted({record["repo"] for record in records} - {None}):
        records += stored.records((pc.field("split") == "train") & pc.field("repo").isin(repos))
    return [
        _File(
            r["repo"],
            r["path"],
            r["language"],
            r["content_hash"],
            functools.cache(functools.partial(text, r)),
            r["split"] != "train",
        )
        for r in records
    ]


def _cut(files: list[_File], count: int, chance: random.Random) -> Iterator[Gap]:
    """The kinds take turns. No two gaps end at one place, since their answers would go together."""
    targets, repos, seen = [file for file in files if file.is_target], defaultdict(list), set()
    for file in files:
        repos[file.repo].append(file)
    kinds = itertools.cycle(KINDS)
    for kind in itertools.islice(kinds, 3 * count):
        for _ in range(_TRIES):
            file = targets[number := chance.randrange(len(targets))]
            text, is_python = file.text(), file.language == PYTHON
            lines = lines_of(text)
            span = lines and KINDS[kind](
                lines, chance.randrange(len(lines)), chance.random() * (kind != "line")
            )
            if span and (number, span[1]) not in seen and _is_code(text, *span, is_python):
                seen.add((number, span[1]))
                parts = text[: span[0]], text[span[0] : span[1]], text[span[1] :]
                context = _related(file, repos[file.repo], parts[0])
                yield Gap(
                    kind,
                    file.repo,
                    file.path,
                    is_python,
                    *parts,
                    context,
                    names_of(file.content_hash, file.repo, file.path),
                )
                break


def _is_code(text: str, start: int, end: int, is_python: bool) -> bool:
    """Whole statements after the first line, without comments, so that layout cannot decide where an answer ends."""
    first = text.rfind("\n", 0, start) + 1
    whole, before = text[first:end], text[:first].rstrip()
    if (
        not before
        or not _SHORTEST <= end - start <= _LONGEST
        or any(_PROSE.match(line.strip()) for line in whole.split("\n"))
    ):
        return False
    if (is_python and "#" in lift(whole).skeleton) or (
        not is_python and re.search(r"(?:^|\s)(?://|/\*|#)", whole)
    ):
        return False
    if first == start and before.endswith('"""'):  # There a SPy model is held to the docstring's block.
        return False
    is_inside = before.endswith("\\") or (
        bracket_depth(before, True) if is_python else before.endswith(tuple("([,"))
    )
    return not (is_inside or bracket_depth(whole, is_python) or whole.endswith((",", "\\")))


def _related(file: _File, others: list[_File], prefix: str) -> list[tuple[str, str]]:
    """What the text before the gap imports, and then its folder's files."""
    others = [other for other in others if other.path and other is not file]
    if not file.path:
        return []
    paths = [*(str(other.path) for other in others), file.path]
    imported = resolve(paths, [[] for _ in others] + [imports_of(file.path, prefix)])[-1][::-1]
    near = (
        n for n, other in enumerate(others) if posixpath.dirname(paths[n]) == posixpath.dirname(file.path)
    )
    chosen = list(dict.fromkeys([*imported, *itertools.islice(near, _NEIGHBOURS)]))[:_NEIGHBOURS]
    return [(paths[number], others[number].text()) for number in reversed(chosen)]


def _of_record(record: dict[str, Any], name: str) -> Gap:
    try:
        about, chunks = record.get("metadata") or {}, record.get("crossfile_context") or {}
        context = [
            (str(one["filename"]), str(one["retrieved_chunk"])) for one in (chunks.get("list") or [])[::-1]
        ]
        context = context or [("context", text) for text in [chunks.get("text")] if text]
        parts = (record["prompt"] + "", record["groundtruth"] + "", (record.get("right_context") or "") + "")
        repo, path = ((about.get(key) or "") + "" or None for key in ("repository", "file"))
    except (KeyError, TypeError, AttributeError) as error:
        raise CodetuneError(
            f"A record of {name} is not in CrossCodeEval's layout ({error!r}). Check the file."
        ) from error
    return Gap(
        "rest of line",
        repo,
        path,
        language_of_path(path or "") == PYTHON,
        *parts,
        context,
        names_of(None, repo, path),
    )
