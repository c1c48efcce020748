"""Asks a model to fill gaps, in its own layout. Every model is shown the same characters, as far as it has room."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from codetune.encode.fim import Infiller, fim_format
from codetune.encode.repository import Headers, repo_format
from codetune.errors import CodetuneError
from codetune.evaluate.completion.gaps import Gap, bracket_depth
from codetune.evaluate.completion.scoring import without_layout
from codetune.inference.constraints import Constraint
from codetune.inference.generator import Generator, Reply, Request
from codetune.inference.prompts import code_request, read_code
from codetune.inference.sampling import Sampling
from codetune.spy import encode
from codetune.spy.syntax import is_python

_PREFIX, _SUFFIX, _CONTEXT = 1200, 400, 1200  # Characters.
_ANCHORS, _DRIFT = (60, 20, 6), 1000


class _Asked(NamedTuple):
    request: Request
    whole: Request | None  # The left side before it was cut, for a model that continues it.
    prefix: str


class Completer:
    def __init__(self, generator: Generator, sampling: Sampling, with_suffix: bool = True) -> None:
        self._generator, self._sampling, tokenizer = generator, sampling, generator.tokenizer
        self._room = (generator.files.context or 4096) - sampling.max_new_tokens
        if self._room < 16:
            raise CodetuneError(f"{generator.files.id} has no room for a prompt. Lower --max-new-tokens.")
        self._headers = Headers(tokenizer, generator.encoder, 1024) if repo_format(tokenizer) else None
        fills = with_suffix and fim_format(tokenizer) and not generator.traits.spy
        self._infiller = Infiller(tokenizer, generator.encoder) if fills else None
        self._control = set(generator.encoder.control.values())

    @property
    def sees_suffix(self) -> bool:
        return self._infiller is not None

    def answers(self, gaps: list[Gap], batch_size: int) -> Iterator[str]:
        for start in range(0, len(gaps), batch_size):
            yield from self._batch(gaps[start : start + batch_size])

    def _batch(self, gaps: list[Gap]) -> list[str]:
        asked = list(map(self._fitted, gaps))

        def is_done(row: int, ids: list[int]) -> bool:
            return ids[-1] in self._control or self._read(gaps[row], asked[row], ids)[1]

        replies = self._generator.generate([one.request for one in asked], self._sampling, is_done)
        return [
            self._read(gap, one, reply.ids)[0] for gap, one, reply in zip(gaps, asked, replies, strict=True)
        ]

    def _fitted(self, gap: Gap) -> _Asked:
        share = 1.0
        while len((asked := self._ask(gap, share)).request.ids) > self._room and share > 0.01:
            share *= 0.7
        return asked._replace(request=replace(asked.request, ids=asked.request.ids[-self._room :]))

    def _ask(self, gap: Gap, share: float) -> _Asked:
        generator, bos = self._generator, self._generator.encoder.bos
        prefix, ids, lead = _end_of(gap.prefix, int(_PREFIX * share)), list(bos), ""
        if self._headers:
            ids = self._headers.opening(gap.repo).tolist()
        for path, text in gap.context:
            shown = self._shown(text, int(_CONTEXT * share / len(gap.context)), gap.is_python)
            ids += self._headers.of_file(path)[0].tolist() if self._headers else self._ids(f"# {path}\n")
            ids += self._ids(shown if self._headers else f"{shown}\n")
        if self._headers:
            header, lead = self._headers.of_file(gap.path, has_gap=self.sees_suffix)
            ids += header.tolist()
        elif gap.context:
            ids += self._ids(f"# {gap.path}\n")
        if self._infiller:
            ids += self._infiller.prompt(lead + prefix, gap.suffix[: int(_SUFFIX * share)])[len(bos) :]
            return _Asked(Request(ids, Constraint()), None, prefix)
        whole, shown_ids = self._left_side(gap, prefix)
        return _Asked(Request(ids + shown_ids or [generator.encoder.eos], whole.constraint), whole, prefix)

    def _left_side(self, gap: Gap, prefix: str) -> tuple[Request, list[int]]:
        """SPy is made from the start of the file, and then cut in the same proportion."""
        generator, skipped = self._generator, len(self._generator.encoder.bos)
        if generator.traits.spy and gap.is_python:
            try:
                whole = code_request(generator, gap.prefix)
                return whole, whole.ids[skipped:][
                    -max(len(whole.ids) * len(prefix) // max(len(gap.prefix), 1), 1) :
                ]
            except CodetuneError:  # It does not parse, and is then shown as it is.
                pass
        whole = code_request(generator, prefix, spy=False)
        return whole, whole.ids[skipped:]

    def _shown(self, text: str, size: int, may_be_python: bool) -> str:
        """The start of another file."""
        if self._generator.traits.spy and may_be_python and is_python(text):
            stored = self._ids(encode(text))
            return self._generator.text_of(stored[: len(stored) * size // max(len(text), size, 1)])
        return text if len(text) <= size else text[: text.rfind("\n", 0, size) + 1]

    def _ids(self, text: str) -> list[int]:
        return list((self._headers or self._generator).encoder.encode([text])[0].tolist())

    def _read(self, gap: Gap, asked: _Asked, ids: list[int]) -> tuple[str, bool]:
        """The answer, and whether more tokens could not change it."""
        ids = ids[: next((n for n, token in enumerate(ids) if token in self._control), len(ids))]
        if asked.whole is None:
            text = asked.prefix + self._generator.text_after(ids)
            return answer_in(text, len(asked.prefix), gap.kind, gap.is_python)
        if asked.whole.constraint.state is None:
            healed = "".join(asked.whole.constraint.starts)
            return answer_in(
                asked.prefix + self._generator.text_after(ids)[len(healed) :], len(asked.prefix), gap.kind
            )
        if (starts := asked.whole.constraint.starts) and not self._generator.text_after(ids).startswith(
            starts
        ):
            return "", False  # It is still writing the prefix's last word again.
        text = read_code(self._generator, asked.whole, Reply(ids, True)).text.rstrip()
        return answer_in(text, _cursor_in(text, gap.prefix), gap.kind, gap.is_python)


def answer_in(text: str, cursor: int, kind: str, is_python: bool = True) -> tuple[str, bool]:
    """It ends with its statement, or with its block, whether or not the model stopped there."""
    start = (
        cursor
        if text[text.rfind("\n", 0, cursor) + 1 : cursor].strip()
        else len(text) - len(text[cursor:].lstrip())
    )
    first = text.rfind("\n", 0, start) + 1
    lines, end = text[first:].split("\n"), first
    for number, line in enumerate(lines):
        if number and not bracket_depth(text[first:end], is_python) > 0:
            is_outside = line.strip() and _indent(line) < _indent(lines[0])
            if kind != "block" or is_outside:
                return text[start : end - 1].rstrip(), True
        end += len(line) + 1
    return text[start:], False


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _end_of(text: str, size: int) -> str:
    """From the start of a line, where one is near."""
    return (
        text
        if len(text) <= size
        else text[text.find("\n", len(text) - size, len(text) - size // 2) + 1 or -max(size, 1) :]
    )


def _cursor_in(decoded: str, prefix: str) -> int:
    """Decoded SPy has another layout, and lacks some brackets, so the prefix's end is looked for near its old place."""
    bare, before = without_layout(decoded), without_layout(prefix)
    count = len(bare)
    for size in _ANCHORS:
        tail = before[-size:]
        places = (bare.rfind(tail, 0, len(before)), bare.find(tail, max(len(before) - len(tail), 0)))
        if ends := [place + len(tail) for place in places if place >= 0 and len(before) - place < _DRIFT]:
            count = min(ends, key=lambda end: abs(end - len(before)))
            break
    marks = [index for index, character in enumerate(decoded) if not character.isspace()]
    is_new_line = not prefix.rpartition("\n")[2].strip()
    return (
        len(decoded)
        if count >= len(marks)
        else marks[count]
        if is_new_line or not count
        else marks[count - 1] + 1
    )
