"""The completion benchmark: cuts gaps in files, asks each model to fill them, and scores the answers."""

import functools
import itertools
import math
import posixpath
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from rapidfuzz.distance import Levenshtein
from transformers import set_seed

from codetune.encode.documents import StoredDocuments, is_folder
from codetune.encode.gaps import KINDS, lines_of
from codetune.errors import CodetuneError
from codetune.evaluate.bits_per_byte import source_documents
from codetune.evaluate.settings import EvaluateSettings
from codetune.inference.answers import read_reply
from codetune.inference.generator import Generator, Reply
from codetune.inference.prompts import Code, Prompt, Prompter, end_of
from codetune.inference.sampling import Sampling
from codetune.models.trained_on import Names, names_of
from codetune.progress import OnProgress, Progress
from codetune.sources.datafile import format_of
from codetune.sources.imports import imports_of, resolve
from codetune.sources.languages import PYTHON, language_of_path
from codetune.sources.open import read_records
from codetune.spy import decode_leniently
from codetune.spy.grammar import depth_change
from codetune.spy.literals import lift

GAPS = 300

_LONGEST = 160  # The characters of a gap.
_SHORTEST = 4
_TRIES = 50
_NEIGHBOURS = 3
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
    count = count or GAPS
    gaps = list(itertools.islice(_cut(files, count, random.Random(seed)), count))
    if not gaps:
        raise CodetuneError(f"{name} has no line of code to leave out. Pass another --dataset.")
    return gaps


def bracket_depth(text: str, is_python: bool) -> int:
    """Return how many brackets a text leaves open.

    In other languages than Python, braces are blocks and do not count.
    """
    if is_python:
        lifted = lift(text)
        depth = depth_change(lifted.skeleton)
        return depth + 1 if lifted.unclosed else depth
    bare = re.sub(r"""(["'])(?:\\.|[^\\\n])*?\1""", "", text)
    return sum(map(bare.count, "([")) - sum(map(bare.count, ")]"))


def _of_source(name: str, on_progress: OnProgress) -> list[_File]:
    return [
        _File(
            document.repo,
            document.path,
            document.language,
            document.content_hash,
            functools.partial(str, document.plain_text),
        )
        for document in source_documents(name, None, on_progress)
    ]


def _of_folder(name: str) -> list[_File]:
    """Return a folder's held-out files, and as their context the other files of their repositories."""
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
            row["repo"],
            row["path"],
            row["language"],
            row["content_hash"],
            functools.cache(functools.partial(text, row)),
            row["split"] != "train",
        )
        for row in records
    ]


def _cut(files: list[_File], count: int, chance: random.Random) -> Iterator[Gap]:
    """Yield gaps of each kind in turn. No two end at one place, since their answers would go together."""
    targets = [file for file in files if file.is_target]
    repos = defaultdict(list)
    seen = set()
    for file in files:
        repos[file.repo].append(file)
    kinds = itertools.cycle(KINDS)
    for kind in itertools.islice(kinds, 3 * count):
        for _ in range(_TRIES):
            number = chance.randrange(len(targets))
            file = targets[number]
            text = file.text()
            is_python = file.language == PYTHON
            lines = lines_of(text)
            if not lines:
                continue
            line = chance.randrange(len(lines))
            share = chance.random()
            span = KINDS[kind](lines, line, 0.0 if kind == "line" else share)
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
    """Tell whether a span can be a gap: whole statements after the first line, without comments.

    Layout then cannot decide where an answer ends.
    """
    line_start = text.rfind("\n", 0, start) + 1
    lines = text[line_start:end]
    before = text[:line_start].rstrip()
    if not before or not _SHORTEST <= end - start <= _LONGEST or _has_comment(lines, is_python):
        return False
    if line_start == start and before.endswith('"""'):  # There a SPy model is held to the docstring's block.
        return False
    is_in_brackets = bracket_depth(before, True) != 0 if is_python else before.endswith(("(", "[", ","))
    if is_in_brackets or before.endswith("\\"):
        return False
    return not (bracket_depth(lines, is_python) or lines.endswith((",", "\\")))


def _has_comment(code: str, is_python: bool) -> bool:
    if any(_PROSE.match(line.strip()) for line in code.split("\n")):
        return True
    if is_python:
        return "#" in lift(code).skeleton
    return re.search(r"(?:^|\s)(?://|/\*|#)", code) is not None


def _related(file: _File, others: list[_File], prefix: str) -> list[tuple[str, str]]:
    """Return the files to show as context: those that the text before the gap imports, then its folder's."""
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
    """Read a gap from a record in CrossCodeEval's layout."""
    try:
        about = record.get("metadata") or {}
        chunks = record.get("crossfile_context") or {}
        retrieved = reversed(chunks.get("list") or [])
        context = [(str(chunk["filename"]), str(chunk["retrieved_chunk"])) for chunk in retrieved]
        if not context and chunks.get("text"):
            context = [("context", chunks["text"])]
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


# The characters that a model is shown before the gap, after it, and of other files.
_PREFIX = 1200
_SUFFIX = 400
_CONTEXT = 1200


class Completer:
    def __init__(self, generator: Generator, sampling: Sampling, with_suffix: bool | None = None) -> None:
        self._generator = generator
        self._sampling = sampling
        self._prompter = Prompter(generator)
        self._room = (generator.files.context or 4096) - sampling.max_new_tokens
        if self._room < 16:
            raise CodetuneError(f"{generator.files.id} has no room for a prompt. Lower --max-new-tokens.")
        self.sees_suffix = not generator.traits.spy and self._prompter.takes_suffix(with_suffix)
        self._control = set(generator.encoder.control.values())

    def answers(self, gaps: list[Gap], batch_size: int) -> Iterator[str]:
        for start in range(0, len(gaps), batch_size):
            yield from self._batch(gaps[start : start + batch_size])

    def _batch(self, gaps: list[Gap]) -> list[str]:
        prompts = list(map(self._ask, gaps))

        def is_done(row: int, ids: list[int]) -> bool:
            return ids[-1] in self._control or self._read(gaps[row], prompts[row], ids)[1]

        replies = self._generator.generate([prompt.request for prompt in prompts], self._sampling, is_done)
        return [
            self._read(gap, prompt, reply.ids)[0]
            for gap, prompt, reply in zip(gaps, prompts, replies, strict=True)
        ]

    def _ask(self, gap: Gap) -> Prompt:
        size = _CONTEXT // max(len(gap.context), 1)
        others = [
            (path, text if len(text) <= size else text[: text.rfind("\n", 0, size) + 1])
            for path, text in gap.context
        ]
        suffix = gap.suffix[:_SUFFIX] if self.sees_suffix else None
        code = Code(end_of(gap.prefix, _PREFIX), suffix, others, gap.path, gap.repo)
        return self._prompter.code(code, self._room, spy=gap.is_python)

    def _read(self, gap: Gap, prompt: Prompt, ids: list[int]) -> tuple[str, bool]:
        """Return the answer, and whether more tokens could not change it."""
        ids = ids[: next((n for n, token in enumerate(ids) if token in self._control), len(ids))]
        prefix = end_of(gap.prefix, _PREFIX)
        text = prefix + read_reply(self._generator, prompt, Reply(ids, has_ended=False))
        return answer_in(text, len(prefix), gap.kind, gap.is_python)


def answer_in(text: str, cursor: int, kind: str, is_python: bool = True) -> tuple[str, bool]:
    """Return the answer that starts at `cursor`, and whether it is finished.

    It ends with its statement, or with its block, whether or not the model stopped there.
    """
    has_code_before = text[text.rfind("\n", 0, cursor) + 1 : cursor].strip()
    start = cursor if has_code_before else len(text) - len(text[cursor:].lstrip())
    first = text.rfind("\n", 0, start) + 1
    lines = text[first:].split("\n")
    end = first
    for number, line in enumerate(lines):
        if number and not bracket_depth(text[first:end], is_python) > 0:
            is_outside = line.strip() and _indent(line) < _indent(lines[0])
            if kind != "block" or is_outside:
                return text[start : end - 1].rstrip(), True
        end += len(line) + 1
    return text[start:], False


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


Marks = dict[str, list[float]]  # For each figure, every gap's value.


def without_layout(text: str) -> str:
    return "".join(text.split())


def marks_of(answers: list[str], truths: list[str], suffix: str = "") -> Marks:
    pairs = [
        (without_layout(answer), without_layout(truth)) for answer, truth in zip(answers, truths, strict=True)
    ]
    return {
        f"exact_match{suffix}": [float(answer == truth) for answer, truth in pairs],
        f"edit_similarity{suffix}": [Levenshtein.normalized_similarity(*pair) for pair in pairs],
    }


def paired_difference(marks: list[float], first: list[float]) -> tuple[float, float, float]:
    """Return the mean difference from the first model's marks, and its 95% interval, as if gaps were independent."""
    differences = [mark - other for mark, other in zip(marks, first, strict=True)]
    mean = statistics.fmean(differences)
    margin = 1.96 * statistics.stdev(differences) / math.sqrt(len(marks)) if len(marks) > 1 else 1.0
    return mean, mean - margin, mean + margin


def complete(
    generator: Generator, gaps: list[Gap], settings: EvaluateSettings, on_progress: OnProgress
) -> tuple[Marks, list[dict[str, Any]], bool]:
    """Return the marks, a record of each gap, and whether the model saw the suffix."""
    completer = Completer(generator, settings, settings.suffix)
    set_seed(settings.seed)
    asked = [*gaps, *(replace(gap, context=[]) for gap in gaps if gap.context)]
    answers: list[str] = []
    for answer in completer.answers(asked, settings.batch_size):
        answers.append(answer)
        on_progress(Progress(f"Completing with {generator.files.id}", len(answers), len(asked), "gaps"))
    later = iter(answers[len(gaps) :])
    truths = [gap.middle for gap in gaps]
    alone = [next(later) if gap.context else answer for gap, answer in zip(gaps, answers, strict=False)]
    records = [
        {"path": gap.path, "line": gap.prefix.count("\n") + 1, "kind": gap.kind, "truth": gap.middle}
        | {"completion": answer, "completion_alone": answer_alone}
        for gap, answer, answer_alone in zip(gaps, answers, alone, strict=False)
    ]
    return (
        marks_of(answers[: len(gaps)], truths) | marks_of(alone, truths, "_alone"),
        records,
        completer.sees_suffix,
    )
