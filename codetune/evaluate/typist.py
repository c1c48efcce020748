"""A typist, who is offered a suggestion before each word, and takes it with one key if it is wholly right.

The suggestions are those of the completer that `serve` uses. To save time, neighbouring lines are typed side by side on
one rehearsal, which is a single pass of the model over their true text. A suggestion is broken off once it is sure
to be shown and to be wrong.
"""

import functools
import itertools
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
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
from codetune.inference.rehearsal import NotRehearsedError
from codetune.inference.sampling import Sampling
from codetune.retrieval.index import Index
from codetune.retrieval.windows import CodeFile

_WORD = re.compile(r"\w+|[^\w\s]+")  # A run of signs counts as a word too.
_SHORTEST_PROMPT = 16  # Tokens.
_MOST_REHEARSED = 768  # Tokens, whose logits are held at once. Qwen's take 0.6 MB each.
_TOKENS_OF_A_START = 64  # Prompts that agree in so many first tokens count as starting alike.
_CONTEXT_TOKENS = 256  # For the snippets that a benchmark brings, where the policy has no room for any.


class Way(NamedTuple):
    """One way of asking for suggestions."""

    retrieves: bool
    confidences: Sequence[float]  # Each gap is typed once with each of these as the least confidence.


class Offer(NamedTuple):
    cursor: int  # In the line.
    text: str  # Of a wrong one, this may be only the start.
    is_right: bool


@dataclass(frozen=True)
class TypedGap:
    offers: dict[float, list[Offer]]  # The suggestions that were shown, for each least confidence.
    is_exact: bool  # Whether the model writes all of the gap when it is asked for a whole line.
    bits: float | None  # What the gap's text costs the model. In SPy it has no tokens of its own.
    waits: Sequence[float] = ()  # Seconds, if it was also typed as in an editor.


@dataclass(eq=False)
class _Line:
    """A gap while it is typed in one way."""

    gap: Gap
    way: Way
    code: Code
    index: Index | None
    prompt: Prompt  # At its start.
    truth: list[int]  # What should follow the prompt, with the line's end. It is empty in SPy.
    suggestions: dict[int, dict[float, str]] = field(default_factory=dict)  # By cursor and least confidence.

    @property
    def true_text(self) -> list[int]:
        return self.prompt.request.ids + self.truth[:-1]


def offers_in(text: str, suggest: Callable[[int], str]) -> list[Offer]:
    """Type a text word by word, and return the suggestions shown. `suggest` gives the one for a cursor position."""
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
    def __init__(self, generator: Generator, policy: Policy, sampling: Sampling) -> None:
        self._generator = generator
        self._completer = Completer(generator, generator, policy)
        self._sampling = sampling
        if self._completer.context - sampling.max_new_tokens < _SHORTEST_PROMPT:
            raise CodetuneError(f"{generator.files.id} has no room for a prompt. Lower --max-new-tokens.")
        # SPy cannot be cut between characters, so such a model has never seen a gap.
        self.sees_suffix = not generator.traits.spy and self._completer.takes_suffix
        self._index_of = functools.lru_cache(1)(self._index)

    def type_gaps(self, gaps: list[Gap], ways: list[Way]) -> list[list[TypedGap]]:
        """Type some gaps of one file, and return them for each way."""
        lines_by_gap = [[self._line(gap, way) for way in ways] for gap in gaps]
        typed: dict[_Line, TypedGap] = {}
        for lines in _in_rehearsals([line for of_gap in lines_by_gap for line in of_gap]):
            typed |= self._type_side_by_side(lines)
        return [[typed[of_gap[number]] for of_gap in lines_by_gap] for number in range(len(ways))]

    def most_with_one_start(self, gaps: list[Gap]) -> list[Gap]:
        """Return the longest run of a file's gaps whose prompts start alike, and so can share the model's cache.

        A long prompt is cut at its top, and must be read again whenever that cut moves.
        """

        def start_of(gap: Gap) -> list[int]:
            prompt = self._completer.prompt(*self._question(gap, retrieves=False), self._sampling)
            return prompt.request.ids[:_TOKENS_OF_A_START] if prompt.is_shortened else []

        return max((list(run) for _, run in itertools.groupby(gaps, start_of)), key=len)

    def whole_line(self, gap: Gap, retrieves: bool) -> str:
        """Return the suggestion at the start of a gap, however unsure it is."""
        code, index = self._question(gap, retrieves)
        return self._completer.complete(code, index, self._limits(gap, min_confidence=0)).text.rstrip()

    def waits_in(self, gap: Gap, way: Way) -> list[float]:
        """Type a gap as in an editor, and return the seconds that each suggestion took once the prompt was read."""
        code, index = self._question(gap, way.retrieves)
        self._generator.read(self._completer.prompt(code, index, self._sampling).request, forgets_rest=True)
        waits = []

        def suggest(cursor: int) -> str:
            typed = replace(code, prefix=code.prefix + gap.middle[:cursor])
            started = time.perf_counter()
            answer = self._completer.complete(typed, index, self._limits(gap, min(way.confidences)))
            waits.append(time.perf_counter() - started)
            return answer.text

        offers_in(gap.middle, suggest)
        return waits

    def _type_side_by_side(self, lines: list[_Line]) -> dict[_Line, TypedGap]:
        """Type lines that share a rehearsal.

        A suggestion that strays from the true text needs another pass of the model. Each round runs one such pass
        for all the lines, and then tries the unfinished lines again.
        """
        first = lines[0].prompt.request
        typed: dict[_Line, TypedGap] = {}
        may_retry = not self._sampling.temperature  # A random answer would come out differently.
        with self._generator.rehearsing(first, lines[-1].true_text, branches=may_retry) as run_pass:
            while len(typed) < len(lines):
                run_pass()
                for line in lines:
                    if line not in typed and (finished := self._try_to_type(line)):
                        typed[line] = finished
        return typed

    def _try_to_type(self, line: _Line) -> TypedGap | None:
        """Type a line at each of its way's confidences, or return None if that needs another pass of the model.

        A suggestion that must wait for a pass is nearly always wrong. So typing goes on as if it were empty, to find
        the other suggestions that the same pass can serve.
        """
        waiting = set()

        def suggest(least: float, cursor: int) -> str:
            if cursor not in line.suggestions and cursor not in waiting:
                try:
                    line.suggestions[cursor] = self._suggestions_at(line, cursor)
                except NotRehearsedError:
                    waiting.add(cursor)
            return "" if cursor in waiting else line.suggestions[cursor][least]

        offers = {
            least: offers_in(line.gap.middle, functools.partial(suggest, least))
            for least in line.way.confidences
        }
        if waiting:
            return None
        try:
            bits, is_exact = self._judge(line)
        except NotRehearsedError:
            return None
        return TypedGap(offers, is_exact, bits)

    def _suggestions_at(self, line: _Line, cursor: int) -> dict[float, str]:
        """Return the suggestion for each least confidence, by asking once at the lowest and shortening the answer."""
        middle = line.gap.middle
        typed = replace(line.code, prefix=line.code.prefix + middle[:cursor])
        limits = self._limits(line.gap, min(line.way.confidences))
        limits = replace(limits, is_hopeless=lambda start: not middle.startswith(start, cursor))
        answer = self._completer.complete(typed, line.index, limits)
        return {least: suggestion_in(answer, typed, least) for least in line.way.confidences}

    def _judge(self, line: _Line) -> tuple[float | None, bool]:
        """Return the bits that a line costs the model, or None in SPy, and whether it writes the line unaided."""
        middle = without_layout(line.gap.middle)
        bits = None
        if line.truth:
            prompt = line.prompt
            prediction = self._generator.predict(prompt.request, line.truth, prompt.healed + line.gap.middle)
            bits = prediction.nats / math.log(2)
            # The prediction also shows how the model would start, which rules out most lines without decoding.
            greedy = read_reply(self._generator, prompt, Reply(prediction.greedy_start, has_ended=False))
            start = without_layout(greedy).rstrip("\ufffd")  # Its last token may end inside a character.
            if not middle.startswith(start) and not start.startswith(middle):
                return bits, False
        limits = self._limits(line.gap, min_confidence=0)
        limits = replace(limits, is_hopeless=lambda start: not middle.startswith(without_layout(start)))
        written = self._completer.complete(line.code, line.index, limits).text
        return bits, without_layout(written) == middle

    def _line(self, gap: Gap, way: Way) -> _Line:
        code, index = self._question(gap, way.retrieves)
        prompt = self._completer.prompt(code, index, self._sampling)
        truth = [] if prompt.window else self._completer.prompter.ids(f"{prompt.healed}{gap.middle}\n")
        return _Line(gap, way, code, index, prompt, truth)

    def _limits(self, gap: Gap, min_confidence: float) -> Limits:
        """Each line is judged by itself, so a suggestion stops at its end."""
        stop = () if "\n" in gap.middle else ("\n",)
        return Limits(self._sampling, stop, min_confidence=min_confidence)

    def _question(self, gap: Gap, retrieves: bool) -> tuple[Code, Index | None]:
        """Return a gap as the completer's input. Retrieval adds the gap's snippets, and an index of any repository."""
        code = Code(gap.prefix, gap.suffix, path=gap.path, repo=gap.repo)
        if not retrieves:
            return code, None
        tokens = self._completer.policy.retrieval_tokens or _CONTEXT_TOKENS
        code = replace(code, others=self._completer.prompter.within(gap.context, tokens))
        return code, self._index_of(gap.repository) if gap.repository else None

    def _index(self, repository: tuple[CodeFile, ...]) -> Index:
        return Index.of(repository, self._completer.indexing)


def _in_rehearsals(lines: list[_Line]) -> list[list[_Line]]:
    """Group lines that one pass of the model can serve: each one's tokens start with all those of the one before."""
    groups: list[list[_Line]] = []
    for line in lines:
        group = next((group for group in groups if _can_join(line, group)), None)
        if group:
            group.append(line)
        else:
            groups.append([line])
    return groups


def _can_join(line: _Line, group: list[_Line]) -> bool:
    text = line.true_text
    so_far = group[-1].true_text
    rehearsed_tokens = len(text) - len(group[0].prompt.request.ids)
    return text[: len(so_far)] == so_far and rehearsed_tokens <= _MOST_REHEARSED
