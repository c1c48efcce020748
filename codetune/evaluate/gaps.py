"""The gaps that a typist fills: lines of code without their indentation, in a stretch of each of many files."""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from codetune.completion.lexing import IN_COMMENT, IN_STRING, lexer_for, outline
from codetune.encode.documents import StoredDocuments, is_folder
from codetune.errors import CodetuneError
from codetune.evaluate.bits_per_byte import source_documents
from codetune.models.trained_on import Names, names_of
from codetune.progress import OnProgress
from codetune.redaction.shapes import REDACTED
from codetune.retrieval.windows import CodeFile, Snippet
from codetune.sources.datafile import format_of
from codetune.sources.document import Document
from codetune.sources.languages import code_languages
from codetune.sources.open import read_records
from codetune.spy import decode_leniently

GAPS_IN_A_FILE = 24  # Files differ more than lines, but each file must be read first.
LINES_BELOW = 64  # Of the cursor, as llama.vim sends them.

_USUAL_GAPS = 300
_FEWEST_FILES = 8
# A stretch spans at most so many lines for each gap. Gaps further apart would each need their own prompt read.
_LINES_FOR_A_GAP = 3
_LONGEST = 160  # The characters of a gap.
_SHORTEST = 4


@dataclass(frozen=True)
class Gap:
    repo: str | None
    path: str | None
    prefix: str
    middle: str
    suffix: str  # What stands below the cursor while the gap is typed.
    context: list[Snippet]  # What a benchmark has retrieved for it, the best first.
    names: Names = ()  # Those of its file.
    repository: tuple[CodeFile, ...] = field(default=(), repr=False)  # The files that retrieval may draw on.

    @property
    def line(self) -> int:
        return self.prefix.count("\n") + 1

    @property
    def file(self) -> Hashable:
        """Return a key that the gaps of one file share. A gap that names no file counts as a file of its own."""
        return self.names or self.path or self.prefix


@dataclass(frozen=True, eq=False)
class SourceFile:
    repo: str | None
    path: str | None
    language: str | None
    content_hash: str | None
    text: Callable[[], str]  # A shard folder's file is decoded only if it is needed.
    to_type: frozenset[int] | None = None  # The numbers of the only lines that may be gaps, from 0.
    is_replayed: bool = False  # Whether those lines are typed as if new, and so are missing below the cursor.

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


Stretch = tuple[SourceFile, list[int]]  # With the numbers of its lines.


def read_gaps(name: str, count: int | None, seed: int, on_progress: OnProgress) -> list[Gap]:
    """Read the ready-made gaps of a CrossCodeEval file, or cut gaps in a source or a shard folder's held-out files."""
    is_stored = is_folder(name)
    if not is_stored and format_of(name) == "json" and Path(name).is_file():
        records = read_records(name)
        if records and "groundtruth" in records[0]:
            return [_of_record(record, name) for record in records[:count]]
    if is_stored:
        targets, only_for_retrieval = _of_folder(name)
    else:
        targets = list(map(SourceFile.of, source_documents(name, None, on_progress)))
        only_for_retrieval = []
    gaps = cut_gaps(targets, count or _USUAL_GAPS, seed)
    if not gaps:
        raise CodetuneError(f"{name} has no line of code to leave out. Pass another --dataset.")
    gaps.sort(key=lambda gap: gap.repo or "")  # Neighbours share the index of their repository.
    return with_repositories(gaps, [*targets, *only_for_retrieval])


def cut_gaps(files: list[SourceFile], count: int, seed: int) -> list[Gap]:
    """Return up to `count` gaps, from one stretch of lines in each file. Only the files that are needed are read.

    The files are taken in random order. If they give too few gaps, the stretches are made longer.
    """
    files = [file for file in files if file.may_be_code]
    random.Random(seed).shuffle(files)
    numbers_in = functools.cache(_lines_to_type)
    length = min(GAPS_IN_A_FILE, math.ceil(count / _FEWEST_FILES))
    while True:
        stretches = ((file, _stretch(numbers_in(file), length, seed)) for file in files)
        lines = (
            (file, number) for file, stretch in _long_ones_first(stretches, length) for number in stretch
        )
        places = list(itertools.islice(lines, count))
        if len(places) == count:
            break
        if len(places) == sum(len(numbers_in(file)) for file in files):  # No line is left.
            break
        length += math.ceil(length / 2)
    gaps = []
    for file, of_file in itertools.groupby(places, lambda place: place[0]):
        gaps += _gaps_at(file, [number for _, number in of_file])
    return gaps


def by_file(gaps: list[Gap]) -> list[list[Gap]]:
    return [list(of_file) for _, of_file in itertools.groupby(gaps, lambda gap: gap.file)]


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


def _lines_to_type(file: SourceFile) -> list[int]:
    """Return the numbers of the lines that may be gaps. The first line has no text above it, and is left out."""
    text = file.text()
    outlines = outline(text, lexer_for(file.language, file.path)).split("\n")
    numbers = []
    for number, (line, code) in enumerate(zip(text.split("\n"), outlines, strict=True)):
        is_allowed = number > 0 and (file.to_type is None or number in file.to_type)
        if is_allowed and _SHORTEST <= len(line.strip()) <= _LONGEST:
            has_code = code.strip(f"{IN_COMMENT}{IN_STRING} \t\r")  # More than comments and strings.
            if has_code and REDACTED not in line:
                numbers.append(number)
    return numbers


def _stretch(numbers: list[int], length: int, seed: int) -> list[int]:
    """Return up to `length` of the line numbers in a row, from a random one on, without those too far below it."""
    first = random.Random(f"{seed} {numbers}").randint(0, max(len(numbers) - length, 0))
    stretch = numbers[first : first + length]
    return [number for number in stretch if number - stretch[0] < _LINES_FOR_A_GAP * length]


def _long_ones_first(stretches: Iterable[Stretch], length: int) -> Iterator[Stretch]:
    """Put last the stretches with under `length` / 2 lines, whose files cost the model as much for fewer gaps."""
    short = []
    for file, numbers in stretches:
        if 2 * len(numbers) >= length:
            yield file, numbers
        else:
            short.append((file, numbers))
    yield from short


def _gaps_at(file: SourceFile, numbers: list[int]) -> list[Gap]:
    """Make a gap of each of these lines. If the file is typed as if new, a suffix lacks the lines of `to_type`."""
    lines = file.text().replace("\r\n", "\n").split("\n")
    unwritten = file.to_type if file.to_type and file.is_replayed else frozenset()
    names = names_of(file.content_hash, file.repo, file.path)
    gaps = []
    for number in numbers:
        middle = lines[number].strip()
        indentation = lines[number].partition(middle)[0]
        older = (lines[below] for below in range(number + 1, len(lines)) if below not in unwritten)
        suffix = "\n".join(["", *itertools.islice(older, LINES_BELOW)])
        prefix = "\n".join([*lines[:number], indentation])
        gaps.append(Gap(file.repo, file.path, prefix, middle, suffix, context=[], names=names))
    return gaps


def _of_record(record: dict[str, Any], name: str) -> Gap:
    """Read a gap from a record in CrossCodeEval's layout."""
    try:
        about = record.get("metadata") or {}
        chunks = record.get("crossfile_context") or {}
        retrieved = chunks.get("list") or []
        context = [Snippet(str(chunk["filename"]), str(chunk["retrieved_chunk"])) for chunk in retrieved]
        if not context and chunks.get("text"):
            context = [Snippet("context", chunks["text"])]
        prefix, middle = record["prompt"], record["groundtruth"]
        suffix = record.get("right_context") or ""
        repo = about.get("repository") or None
        path = about.get("file") or None
        if not all(isinstance(text, str) for text in (prefix, middle, suffix, repo or "", path or "")):
            raise TypeError("a field that should be text is not")
    except (KeyError, TypeError, AttributeError) as error:
        raise CodetuneError(
            f"A record of {name} is not in CrossCodeEval's layout ({error!r}). Check the file."
        ) from error
    return Gap(repo, path, prefix, middle, suffix, context, names_of(None, repo, path))
