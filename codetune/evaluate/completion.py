"""Has gaps filled by the completer that `serve` uses, in whole lines, and compares its answers with the truth."""

import functools
import math
import re
from dataclasses import replace
from typing import NamedTuple

from codetune.completion.answers import read_reply
from codetune.completion.code import Code
from codetune.completion.completer import Completer, Limits
from codetune.completion.endings import indent_of
from codetune.completion.lexing import lexer_for, open_brackets, outline
from codetune.completion.policy import Policy
from codetune.completion.prompts import Prompt
from codetune.errors import CodetuneError
from codetune.evaluate.gaps import Gap, statement_brackets
from codetune.inference.generator import Generator, Reply
from codetune.inference.sampling import Sampling
from codetune.retrieval.index import Index
from codetune.retrieval.windows import CodeFile
from codetune.sources.languages import PYTHON

LINES_BELOW = 64  # Of the cursor, as llama.vim sends them.

_SHORTEST_PROMPT = 16  # Tokens.
_TEXT_AFTER = 80  # This many characters after a gap decide how its end is cut into tokens.
_CONTEXT_TOKENS = 256  # For the snippets that a benchmark brings, where the policy has no room for any.


class Check(NamedTuple):
    is_exact: bool
    bits: float  # What the gap's true text costs the model.


class GapFiller:
    def __init__(self, generator: Generator, policy: Policy, sampling: Sampling) -> None:
        self._generator = generator
        self._completer = Completer(generator, generator, replace(policy, min_confidence=0))
        self._limits = Limits(sampling)
        if self._completer.context - sampling.max_new_tokens < _SHORTEST_PROMPT:
            raise CodetuneError(f"{generator.files.id} has no room for a prompt. Lower --max-new-tokens.")
        # SPy cannot be cut between characters, so such a model has never seen a gap.
        self.sees_suffix = not generator.traits.spy and self._completer.takes_suffix
        self._index_of = functools.lru_cache(1)(self._index)

    def answer(self, gap: Gap, retrieves: bool) -> str:
        """Return as many statements of the suggestion as the gap has."""
        suggestion = self._completer.complete(*self._question(gap, retrieves), self._limits).text
        if not gap.cursor_line.strip():
            suggestion = suggestion.lstrip("\n")
        return "\n".join(statements(suggestion, gap)[: len(statements(gap.middle, gap))]).rstrip()

    def check(self, gap: Gap, retrieves: bool) -> Check:
        """Tell whether greedy decoding would fill a gap exactly.

        One pass over the true text gives the bits, and shows most wrong answers without decoding them.
        """
        prompt = self._completer.prompt(*self._question(gap, retrieves), self._limits.sampling)
        truth, tokens_of_gap = self._true_ids(gap, prompt)
        prediction = self._generator.predict(prompt.request, truth)
        written = []
        for likeliest, true in zip(prediction.likeliest[:tokens_of_gap], truth, strict=False):
            written.append(likeliest)
            if likeliest != true:
                break
        start = without_layout(read_reply(self._generator, prompt, Reply(written, has_ended=False))).rstrip(
            "\ufffd"
        )
        middle = without_layout(gap.middle)
        may_be_exact = middle.startswith(start) or start.startswith(middle)
        bits = sum(prediction.nats[:tokens_of_gap]) / math.log(2)
        return Check(may_be_exact and is_exact(self.answer(gap, retrieves), gap), bits)

    def _question(self, gap: Gap, retrieves: bool) -> tuple[Code, Index | None]:
        suffix = "".join(gap.suffix.splitlines(keepends=True)[: 1 + LINES_BELOW])
        code = Code(gap.prefix, suffix, path=gap.path, repo=gap.repo)
        if not retrieves:
            return code, None
        others = self._completer.prompter.within(
            gap.context, self._completer.policy.retrieval_tokens or _CONTEXT_TOKENS
        )
        return replace(code, others=others), self._index_of(gap.repository) if gap.repository else None

    def _index(self, repository: tuple[CodeFile, ...]) -> Index:
        return Index.of(repository, self._completer.indexing)

    def _true_ids(self, gap: Gap, prompt: Prompt) -> tuple[list[int], int]:
        """Return the ids with which the file goes on after a prompt, and how many of them reach into the gap."""
        text = prompt.healed + gap.middle
        after = ""
        if not prompt.sees_suffix:
            next_word = re.match(r"\s*\S?", gap.suffix[:_TEXT_AFTER])
            after = next_word[0] if next_word else ""
        ids = self._completer.prompter.ids(text + after)
        count = len(ids)
        while count > 1 and self._generator.text_after(ids[: count - 1]).startswith(text):
            count -= 1
        return ids, count


def statements(text: str, gap: Gap) -> list[str]:
    """Split a text at a gap into its statements. Each has its blank lines before it."""
    start = gap.cursor_line
    code = outline(start + text, lexer_for(PYTHON if gap.is_python else None, gap.path))
    found = []
    done = len(start)
    for end in (line_break.start() for line_break in re.finditer("\n", f"{code}\n")):
        if code[done:end].strip() and open_brackets(code[:end], statement_brackets(gap.is_python)) <= 0:
            found.append((start + text)[done:end])
            done = end + 1
    rest = (start + text)[done:]
    return [*found, rest] if rest.strip() else found


def is_exact(answer: str, gap: Gap) -> bool:
    """Layout does not count, apart from the indentation of Python's statements."""

    def meaning(text: str) -> list[tuple[int, str]]:
        lines = statements(text, gap) or [""]
        lines[0] = gap.cursor_line + lines[0]
        return [(indent_of(line.lstrip("\n")), without_layout(line)) for line in lines]

    if gap.is_python:
        return meaning(answer) == meaning(gap.middle)
    return without_layout(answer) == without_layout(gap.middle)


def without_layout(text: str) -> str:
    return "".join(text.split())
