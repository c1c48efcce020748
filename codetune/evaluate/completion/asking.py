"""Asks a model to fill gaps, in its own layout. Every model is shown the same characters, as far as it has room."""

from collections.abc import Iterator

from codetune.errors import CodetuneError
from codetune.evaluate.completion.gaps import Gap, bracket_depth
from codetune.inference.answers import read_reply
from codetune.inference.generator import Generator, Reply
from codetune.inference.prompts import Code, Prompt, Prompter, end_of
from codetune.inference.sampling import Sampling

_PREFIX, _SUFFIX, _CONTEXT = 1200, 400, 1200  # Characters.


class Completer:
    def __init__(self, generator: Generator, sampling: Sampling, with_suffix: bool | None = None) -> None:
        self._generator, self._sampling, self._prompter = generator, sampling, Prompter(generator)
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
        """The answer, and whether more tokens could not change it."""
        ids = ids[: next((n for n, token in enumerate(ids) if token in self._control), len(ids))]
        prefix = end_of(gap.prefix, _PREFIX)
        text = prefix + read_reply(self._generator, prompt, Reply(ids, has_ended=False))
        return answer_in(text, len(prefix), gap.kind, gap.is_python)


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
