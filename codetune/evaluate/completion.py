"""Asks a model to fill gaps, and reads its answers."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from codetune.errors import CodetuneError
from codetune.evaluate.gaps import Gap
from codetune.inference.answers import read_reply
from codetune.inference.code import Code, end_of
from codetune.inference.endings import bracket_depth, indent_of
from codetune.inference.generator import USUAL_CONTEXT, Generator, Reply
from codetune.inference.prompts import Prompt, Prompter
from codetune.inference.sampling import Sampling

# The characters that a model is shown before the gap, and after it.
PREFIX = 1200
SUFFIX = 400
_SHORTEST_PROMPT = 16  # Tokens.
# This many characters after a gap decide how its end is cut into tokens, and whether an answer is over.
_TEXT_AFTER = 80


class Check(NamedTuple):
    is_exact: bool
    bits: float  # What the gap's true text costs the model.


class Completer:
    """Asks one model. `retrieval_tokens` is the budget for a gap's context, so 0 asks without any."""

    def __init__(self, generator: Generator, sampling: Sampling, with_suffix: bool | None) -> None:
        self._generator = generator
        self._sampling = sampling
        self._prompter = Prompter(generator)
        self._most_prompt_tokens = (generator.files.context or USUAL_CONTEXT) - sampling.max_new_tokens
        if self._most_prompt_tokens < _SHORTEST_PROMPT:
            raise CodetuneError(f"{generator.files.id} has no room for a prompt. Lower --max-new-tokens.")
        # SPy cannot be cut between characters, so such a model has never seen a gap.
        self.sees_suffix = not generator.traits.spy and self._prompter.takes_suffix(with_suffix)
        self._control_ids = set(generator.encoder.control.values())

    def answers(self, gaps: list[Gap], retrieval_tokens: int, batch_size: int) -> Iterator[str]:
        for start in range(0, len(gaps), batch_size):
            batch = gaps[start : start + batch_size]
            yield from self._answers(batch, [self._ask(gap, retrieval_tokens) for gap in batch])

    def check(self, gap: Gap, retrieval_tokens: int) -> Check:
        """Tell whether greedy decoding would fill a gap exactly, which one pass over its true text nearly always shows.

        The model decodes only if it leaves the true tokens in a way that may still spell the same code.
        """
        prompt = self._ask(gap, retrieval_tokens)
        truth, tokens_of_gap = self._true_ids(gap, prompt)
        prediction = self._generator.predict(prompt.request, truth)
        written = []
        for likeliest, true in zip(prediction.likeliest, truth, strict=True):
            written.append(likeliest)
            if likeliest != true:
                break
        answer, is_finished = self._read(gap, prompt, written[: self._sampling.max_new_tokens])
        may_become_exact = without_layout(gap.middle).startswith(without_layout(answer).rstrip("\ufffd"))
        if may_become_exact and not is_finished:
            answer = self._answers([gap], [prompt])[0]
        bits = sum(prediction.nats[:tokens_of_gap]) / math.log(2)
        return Check(without_layout(answer) == without_layout(gap.middle), bits)

    def _true_ids(self, gap: Gap, prompt: Prompt) -> tuple[list[int], int]:
        """Return the ids with which the file goes on after a prompt, and how many of them reach into the gap."""
        text = prompt.healed + gap.middle
        after = ""
        if not prompt.sees_suffix:
            next_word = re.match(r"\s*\S?", gap.suffix[:_TEXT_AFTER])
            after = next_word[0] if next_word else ""
        ids = self._prompter.ids(text + after)
        count = len(ids)
        while count > 1 and self._generator.text_after(ids[: count - 1]).startswith(text):
            count -= 1
        return [*ids, self._generator.encoder.eos], count

    def _answers(self, gaps: list[Gap], prompts: list[Prompt]) -> list[str]:
        def is_done(row: int, ids: list[int]) -> bool:
            return self._read(gaps[row], prompts[row], ids)[1]

        replies = self._generator.generate([prompt.request for prompt in prompts], self._sampling, is_done)
        return [
            self._read(gap, prompt, reply.ids)[0]
            for gap, prompt, reply in zip(gaps, prompts, replies, strict=True)
        ]

    def _ask(self, gap: Gap, retrieval_tokens: int) -> Prompt:
        others = self._prompter.within(gap.context, retrieval_tokens)
        suffix = gap.suffix[:SUFFIX] if self.sees_suffix else None
        code = Code(end_of(gap.prefix, PREFIX, PREFIX // 2), suffix, others, gap.path, gap.repo)
        return self._prompter.code(code, self._most_prompt_tokens, spy=gap.is_python)

    def _read(self, gap: Gap, prompt: Prompt, ids: list[int]) -> tuple[str, bool]:
        """Return the answer, and whether more tokens could not change it."""
        end = next((number for number, token in enumerate(ids) if token in self._control_ids), None)
        prefix = end_of(gap.prefix, PREFIX, PREFIX // 2)
        text = prefix + read_reply(self._generator, prompt, Reply(ids[:end], has_ended=False))
        answer, is_finished = answer_in(text, len(prefix), gap.kind, gap.is_python)
        return answer, is_finished or end is not None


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
            is_outside = line.strip() and indent_of(line) < indent_of(lines[0])
            if kind != "block" or is_outside:
                return text[start : end - 1].rstrip(), True
        end += len(line) + 1
    return text[start:], False


def without_layout(text: str) -> str:
    return "".join(text.split())
