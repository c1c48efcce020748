"""Decodes one request on the cache of the last, and checks a guess at its next tokens in each pass.

A pass over a few tokens costs little more than one over a single token. Code repeats itself, and while a user types
what was suggested, the last answer is the next one too. A wrong guess costs time, but never changes the answer.
A *rehearsal* holds logits that were computed in advance. A *memory* holds a repository's token counts.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from codetune.inference.cache import CachedModel
from codetune.inference.constraints import Constraint, TokenFilter
from codetune.inference.rehearsal import Rehearsal
from codetune.inference.requests import Request
from codetune.inference.sampling import Sampling

_GUESSED = 7  # The most tokens in a guess.
_LONGEST_MATCH = 6  # How many of the last ids are looked for, to make a guess.
_SEPARATOR = -1  # No token has this id, so no match runs across it.


class NextToken(LogitsProcessor):
    """Applies a lone request's constraint and its memory, and keeps the chances that result."""

    def __init__(self, request: Request, token_filter: TokenFilter) -> None:
        self._request = request
        self._token_filter = token_filter
        self._constraints = [request.constraint]  # At index n, the constraint after n written tokens.
        self._scores = torch.zeros(0)
        self._known_chance: float | None = None

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        written = input_ids[0, len(self._request.ids) :].tolist()
        allowed = self._token_filter.allowed(self._constraint_after(written))
        scores.masked_fill_(~allowed.to(scores.device), -torch.inf)
        if memory := self._request.memory:
            scores[0] = memory.mixed(written, scores[0].cpu())
        self._scores = scores[0]
        self._known_chance = None
        return scores

    def chance_of(self, token: int) -> float:
        """Return the last token's chance, among those that were allowed and before any temperature."""
        if self._known_chance is None:
            return float(self._scores.softmax(0)[token])
        return self._known_chance

    def likeliest(self, ids: torch.LongTensor, logits: torch.Tensor, rehearsal: Rehearsal) -> int:
        """Return the likeliest token after `ids`, and note its chance. Both are cached in the rehearsal."""
        written = ids[0, len(self._request.ids) :].tolist()
        memory = self._request.memory
        # The rehearsal keeps `logits` alive, so their `id` stands for them.
        key = (id(logits), self._constraint_after(written), memory.state(written) if memory else None)
        if key not in rehearsal.choices:
            scores = self(ids, logits[None].clone())  # type: ignore[arg-type]
            token = int(scores.numpy().argmax())
            rehearsal.choices[key] = (token, self.chance_of(token))
        token, self._known_chance = rehearsal.choices[key]
        return token

    def _constraint_after(self, written: list[int]) -> Constraint:
        for token in written[len(self._constraints) - 1 :]:
            self._constraints.append(self._token_filter.after(self._constraints[-1], token))
        return self._constraints[len(written)]

    def remembered(self, written: list[int]) -> list[int]:
        """Return the memory's guess at the next tokens. Only a guess at the answer's start heeds the constraint."""
        if not self._request.memory:
            return []
        allowed = self._token_filter.allowed(Constraint() if written else self._request.constraint)
        return self._request.memory.guess(written, allowed.numpy(), _GUESSED)


def decode(
    model: CachedModel, request: Request, next_token: NextToken, sampling: Sampling, limit: int
) -> Iterator[int]:
    """Yield up to `limit` tokens. Their logits come from a rehearsal if it has them, and otherwise from a pass."""
    processors = _processors(next_token, sampling)
    ids = list(request.ids)
    end = len(ids) + limit
    # The same ids for the processors, with room for the answer, so that the prompt is converted only once.
    as_tensor: Any = torch.from_numpy(np.array([ids + [0] * limit]))
    last_text = model.nearest(ids)[-2 * limit :]  # The end of the cached text, which holds the last answer.
    is_greedy = not sampling.temperature and sampling.repetition_penalty == 1
    rehearsal = model.rehearsal

    def chosen(logits: torch.Tensor) -> int:
        scores = processors(as_tensor[:, : len(ids)], logits[None].clone())[0]
        return _drawn(scores) if sampling.temperature else int(scores.numpy().argmax())

    def tokens_of_a_pass() -> Iterator[int]:
        """Run the model once, and yield its tokens up to and with the first that differs from the guess."""
        guess = next_token.remembered(ids[len(request.ids) :]) or _guess(ids, last_text)
        guess = guess[: end - len(ids) - 1]  # A pass gives one token more than was guessed.
        logits = model.logits([*ids, *guess], len(guess) + 1, request.lasting).float().cpu()
        for row, guessed in zip(logits, [*guess, None], strict=True):
            token = chosen(row)
            yield token
            if token != guessed:
                return

    while len(ids) < end:
        rehearsed = rehearsal.logits(ids, lambda: _guess(ids, model.nearest(ids))) if rehearsal else None
        tokens: Iterable[int]
        if not rehearsal or rehearsed is None:
            tokens = tokens_of_a_pass()
        elif is_greedy:
            tokens = [next_token.likeliest(as_tensor[:, : len(ids)], rehearsed, rehearsal)]
        else:
            tokens = [chosen(rehearsed)]
        for token in tokens:
            as_tensor[0, len(ids)] = token
            ids.append(token)
            yield token


def _drawn(scores: torch.Tensor) -> int:
    return int(torch.multinomial(scores.softmax(0), 1))


def _processors(next_token: NextToken, sampling: Sampling) -> LogitsProcessorList:
    """Return the steps that transformers' own `generate` applies to logits, in its order."""
    steps = LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        steps.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    steps.append(next_token)
    if sampling.temperature:
        steps.append(TemperatureLogitsWarper(float(sampling.temperature)))
    if sampling.top_k:
        steps.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        steps.append(TopPLogitsWarper(sampling.top_p))
    return steps


def _guess(ids: list[int], last_text: list[int]) -> list[int]:
    """Guess the next tokens: find the end of `ids` earlier in them or in `last_text`, and return what followed there.

    The longest match wins, and among equals the latest.
    """
    text = np.array([*ids[:-1], _SEPARATOR, *last_text])
    match_ends = np.flatnonzero(text[:-1] == ids[-1])
    # Each round keeps the matches that also agree one id further back, as long as any do.
    for distance in range(1, min(_LONGEST_MATCH, len(ids))):
        agrees = text[match_ends - distance] == ids[-1 - distance]
        longer = match_ends[(match_ends >= distance) & agrees]
        if not len(longer):
            break
        match_ends = longer
    if not len(match_ends):
        return []
    start = match_ends[-1] + 1
    following: list[int] = text[start : start + _GUESSED].tolist()
    return following[: following.index(_SEPARATOR)] if _SEPARATOR in following else following
