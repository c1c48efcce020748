"""The gaps of the completion benchmark: cut in code, never in a comment or a string, each with what retrieval finds."""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from codetune.completion.lexing import IN_COMMENT, IN_STRING, lexer_for, open_brackets, outline
from codetune.encode.documents import StoredDocuments, is_folder
from codetune.encode.gaps import KINDS, lines_of
from codetune.errors import CodetuneError
from codetune.evaluate.bits_per_byte import source_documents
from codetune.models.trained_on import Names, names_of
from codetune.progress import OnProgress
from codetune.retrieval.windows import CodeFile, Snippet
from codetune.sources.datafile import format_of
from codetune.sources.document import Document
from codetune.sources.languages import PYTHON, code_languages, language_of_path
from codetune.sources.open import read_records
from codetune.spy import decode_leniently

GAPS = 300

_LONGEST = 160  # The characters of a gap.
_SHORTEST = 4
_TRIES = 50


@dataclass(frozen=True)
class Gap:
    kind: str
    repo: str | None
    path: str | None
    is_python: bool
    prefix: str
    middle: str
    suffix: str
    context: list[Snippet]  # What a benchmark has retrieved for it, the best first.
    names: Names = ()  # Those of its file.
    repository: tuple[CodeFile, ...] = field(default=(), repr=False)  # The files that retrieval may draw on.

    @property
    def line(self) -> int:
        return self.prefix.count("\n") + 1

    @property
    def cursor_line(self) -> str:
        return self.prefix.rpartition("\n")[2]

    @property
    def file(self) -> Hashable:
        """Return what gaps of one file have in common. A gap that names no file stands for itself."""
        return self.names or self.path or self.prefix


@dataclass(frozen=True, eq=False)
class SourceFile:
    repo: str | None
    path: str | None
    language: str | None
    content_hash: str | None
    text: Callable[[], str]  # A shard folder's file is decoded only if it is needed.

    @classmethod
    def of(cls, document: Document) -> "SourceFile":
        return cls(
            document.repo,
            document.path,
            document.language,
            document.content_hash,
            lambda: document.plain_text,
        )

    @property
    def may_be_code(self) -> bool:
        return self.language is None or self.language in code_languages()


def read_gaps(name: str, count: int | None, seed: int, on_progress: OnProgress) -> list[Gap]:
    """Return gaps in a source or in a shard folder's held-out files, or those of a file in CrossCodeEval's layout."""
    is_stored = is_folder(name)
    if not is_stored and format_of(name) == "json" and Path(name).is_file():
        records = read_records(name)
        if records and "groundtruth" in records[0]:
            return [_of_record(record, name) for record in records[:count]]
    if is_stored:
        targets, others = _of_folder(name)
    else:
        targets = list(map(SourceFile.of, source_documents(name, None, on_progress)))
        others = []
    gaps = cut_gaps(targets, count or GAPS, seed)
    if not gaps:
        raise CodetuneError(f"{name} has no line of code to leave out. Pass another --dataset.")
    return with_repositories(gaps, [*targets, *others])


def cut_gaps(files: list[SourceFile], count: int, seed: int) -> list[Gap]:
    """Return up to `count` gaps, without context. Only the files that are drawn are read."""
    files = [file for file in files if file.may_be_code]
    return list(itertools.islice(_cut(files, count, random.Random(seed)), count)) if files else []


def with_repositories(gaps: list[Gap], files: list[SourceFile]) -> list[Gap]:
    """Give each gap the files of its repository."""
    files_of_repo = defaultdict(list)
    for file in files:
        if file.path and file.may_be_code:
            files_of_repo[file.repo].append(file)

    @functools.cache
    def repository(repo: str | None) -> tuple[CodeFile, ...]:
        return tuple(CodeFile(str(file.path), file.text()) for file in files_of_repo[repo])

    return [replace(gap, repository=repository(gap.repo)) for gap in gaps]


def _of_folder(name: str) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return a folder's held-out files, and the training files of their repositories."""
    stored = StoredDocuments(name)
    if stored.manifest.kind != "code":
        raise CodetuneError(
            f"{stored.place} holds conversations, which have no gaps. Pass code as --dataset."
        )

    def file_of(record: dict[str, Any]) -> SourceFile:
        @functools.cache
        def text() -> str:
            if "spy" in record["changes"]:
                return decode_leniently(stored.text(record)).python
            return stored.text(record)

        return SourceFile(record["repo"], record["path"], record["language"], record["content_hash"], text)

    held_out = list(map(file_of, stored.records(pc.field("split") == "validation")))
    repos = sorted({file.repo for file in held_out if file.repo})
    if not repos:
        return held_out, []
    trained = stored.records((pc.field("split") == "train") & pc.field("repo").isin(repos))
    return held_out, list(map(file_of, trained))


def _cut(files: list[SourceFile], count: int, chance: random.Random) -> Iterator[Gap]:
    """Yield gaps of each kind in turn. No two end at one place, since their answers would go together."""
    lines_in = functools.cache(lambda file: lines_of(file.text()))
    outline_of = functools.cache(_outline)
    seen = set()
    for kind in itertools.islice(itertools.cycle(KINDS), 3 * count):
        for _ in range(_TRIES):
            file = files[chance.randrange(len(files))]
            lines = lines_in(file)
            if not lines:
                continue
            line = chance.randrange(len(lines))
            share = chance.random()
            span = KINDS[kind](lines, line, 0.0 if kind == "line" else share)
            if span is None or (file, span[1]) in seen:
                continue
            start, end = span
            is_python = file.language == PYTHON
            if _SHORTEST <= end - start <= _LONGEST and _is_code(outline_of(file), start, end, is_python):
                seen.add((file, end))
                text = file.text()
                names = names_of(file.content_hash, file.repo, file.path)
                yield Gap(
                    kind,
                    file.repo,
                    file.path,
                    is_python,
                    text[:start],
                    text[start:end],
                    text[end:],
                    [],
                    names,
                )
                break


def _outline(file: SourceFile) -> str:
    return outline(file.text(), lexer_for(file.language, file.path))


def _is_code(code: str, start: int, end: int, is_python: bool) -> bool:
    """Tell whether a span can be a gap: whole statements after the first line, without comments.

    Layout then cannot decide where an answer ends.
    """
    line_start = code.rfind("\n", 0, start) + 1
    lines = code[line_start:end]
    before = code[:line_start].rstrip()
    starts_in_string = code[start - 1 : start + 1] == 2 * IN_STRING
    ends_in_string = code[end : end + 1] == IN_STRING
    if not before or IN_COMMENT in lines or starts_in_string or ends_in_string:
        return False
    if is_python and line_start == start and before.endswith(IN_COMMENT):
        return False  # After a docstring, a SPy model is held to the docstring's block.
    if is_python:
        is_in_brackets = open_brackets(before, statement_brackets(is_python)) != 0
    else:
        is_in_brackets = before.rstrip(f"{IN_COMMENT} \t\n").endswith(("(", "[", ","))
    if is_in_brackets or before.endswith("\\"):
        return False
    return not (open_brackets(lines, statement_brackets(is_python)) or lines.endswith((",", "\\")))


def statement_brackets(is_python: bool) -> str:
    """Return the brackets in which a statement goes on. In other languages than Python, braces are blocks."""
    return "([{" if is_python else "(["


def _of_record(record: dict[str, Any], name: str) -> Gap:
    """Read a gap from a record in CrossCodeEval's layout."""
    try:
        about = record.get("metadata") or {}
        chunks = record.get("crossfile_context") or {}
        retrieved = chunks.get("list") or []
        context = [Snippet(str(chunk["filename"]), str(chunk["retrieved_chunk"])) for chunk in retrieved]
        if not context and chunks.get("text"):
            context = [Snippet("context", chunks["text"])]
        parts = (record["prompt"], record["groundtruth"], record.get("right_context") or "")
        repo = about.get("repository") or None
        path = about.get("file") or None
        if not all(isinstance(text, str) for text in (*parts, repo or "", path or "")):
            raise TypeError("a field that should be text is not")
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
