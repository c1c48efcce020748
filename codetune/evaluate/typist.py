"""A typist, who is offered a suggestion before each word, and takes it with one key if it is wholly right.

The suggestions are those of the completer that `serve` uses. To save time, the model first rehearses the true lines in
one pass, and runs again only where it strays from them.
"""

import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from codetune.completion.answers import read_reply
from codetune.completion.code import Code
from codetune.completion.completer import Completer, Limits
from codetune.completion.policy import Policy
from codetune.completion.prompts import Prompt
from codetune.completion.suggestion import suggestion_in
from codetune.errors import CodetuneError
from codetune.evaluate.gaps import Gap
from codetune.inference.generator import Generator, Reply
from codetune.inference.sampling import Sampling
from codetune.retrieval.index import Index
from codetune.retrieval.windows import CodeFile

_WORD = re.compile(r"\w+|[^\w\s]+")  # A run of signs counts as a word too.
_SHORTEST_PROMPT = 16  # Tokens.
_REHEARSED = 600  # Characters after a gap, which serve the next gaps if those lie in them.
_CONTEXT_TOKENS = 256  # For the snippets that a benchmark brings, where the policy has no room for any.


class Offer(NamedTuple):
    cursor: int  # In the line.
    text: str
    is_right: bool


@dataclass(frozen=True)
class TypedGap:
    offers: dict[float, list[Offer]]  # The suggestions that were shown, for each least confidence.
    is_exact: bool  # Whether the model writes all of the gap when it is asked for a whole line.
    bits: float | None  # What the gap's text costs the model. In SPy it has no tokens of its own.
    waits: list[float]  # Seconds, if it was typed without a rehearsal.


def offers_in(text: str, suggest: Callable[[int], str]) -> list[Offer]:
    """Type a text. `suggest` returns the suggestion for a cursor in it."""
    offers = []
    cursor = 0
    while word := _WORD.search(text, cursor):
        cursor = word.start()
        suggestion = suggest(cursor).rstrip()
        is_right = bool(suggestion) and text.startswith(suggestion, cursor)
        if suggestion:
            offers.append(Offer(cursor, suggestion, is_right))
        cursor = cursor + len(suggestion) if is_right else word.end()
    return offers


def without_layout(text: str) -> str:
    return "".join(text.split())


class Typist:
    def __init__(self, generator: Generator, policy: Policy, sampling: Sampling, retrieves: bool) -> None:
        self._generator = generator
        self._completer = Completer(generator, generator, policy)
        self._sampling = sampling
        self._retrieves = retrieves
        if self._completer.context - sampling.max_new_tokens < _SHORTEST_PROMPT:
            raise CodetuneError(f"{generator.files.id} has no room for a prompt. Lower --max-new-tokens.")
        # SPy cannot be cut between characters, so such a model has never seen a gap.
        self.sees_suffix = not generator.traits.spy and self._completer.takes_suffix
        self._index_of = functools.lru_cache(1)(self._index)

    def type_gap(self, gap: Gap, confidences: Sequence[float], is_timed: bool = False) -> TypedGap:
        """Type a gap once for each least confidence."""
        code, index = self._question(gap)
        limits = self._limits(gap, min(confidences))
        prompt = self._completer.prompt(code, index, self._sampling)
        truth = self._true_ids(prompt, gap.middle + "\n")
        if is_timed:
            self._generator.rehearse(prompt.request, [])  # It then knows the prompt, and nothing of the line.
        elif not self._generator.has_rehearsed(prompt.request, truth[:-1]):
            following = "\n" if prompt.sees_suffix else gap.following[:_REHEARSED]
            self._generator.rehearse(prompt.request, self._true_ids(prompt, gap.middle + following))
        waits = []

        @functools.cache
        def suggestions_at(cursor: int) -> dict[float, str]:
            typed = replace(code, prefix=code.prefix + gap.middle[:cursor])
            started = time.perf_counter()
            answer = self._completer.complete(typed, index, limits)
            if is_timed and cursor:
                waits.append(time.perf_counter() - started)
            return {least: suggestion_in(answer, typed, least) for least in confidences}

        def offers_at(least: float) -> list[Offer]:
            return offers_in(gap.middle, lambda cursor: suggestions_at(cursor)[least])

        offers = {least: offers_at(least) for least in confidences}
        bits, may_be_exact = self._judge(gap, prompt, truth) if truth else (None, True)
        is_exact = may_be_exact and without_layout(self.whole_line(gap)) == without_layout(gap.middle)
        return TypedGap(offers, is_exact, bits, waits)

    def whole_line(self, gap: Gap) -> str:
        """Return the suggestion at the start of a gap, however unsure it is."""
        return self._completer.complete(*self._question(gap), self._limits(gap, 0)).text.rstrip()

    def _judge(self, gap: Gap, prompt: Prompt, truth: list[int]) -> tuple[float, bool]:
        """Return a gap's bits, and whether greedy decoding may write it, which rules out most without decoding."""
        prediction = self._generator.predict(prompt.request, truth, prompt.healed + gap.middle)
        start = read_reply(self._generator, prompt, Reply(prediction.greedy_start, has_ended=False))
        start = without_layout(start).rstrip("\ufffd")
        middle = without_layout(gap.middle)
        return prediction.nats / math.log(2), middle.startswith(start) or start.startswith(middle)

    def _true_ids(self, prompt: Prompt, text: str) -> list[int]:
        return [] if prompt.window else self._completer.prompter.ids(prompt.healed + text)

    def _limits(self, gap: Gap, min_confidence: float) -> Limits:
        """Each line is judged by itself, so a suggestion stops at its end."""
        stop = () if "\n" in gap.middle else ("\n",)
        return Limits(self._sampling, stop, min_confidence=min_confidence)

    def _question(self, gap: Gap) -> tuple[Code, Index | None]:
        code = Code(gap.prefix, gap.suffix, path=gap.path, repo=gap.repo)
        if not self._retrieves:
            return code, None
        tokens = self._completer.policy.retrieval_tokens or _CONTEXT_TOKENS
        code = replace(code, others=self._completer.prompter.within(gap.context, tokens))
        return code, self._index_of(gap.repository) if gap.repository else None

    def _index(self, repository: tuple[CodeFile, ...]) -> Index:
        return Index.of(repository, self._completer.indexing)
