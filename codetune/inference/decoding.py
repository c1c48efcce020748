"""Decodes one request on the cache of the last, and checks a guess at its next tokens in each pass.

A pass over a few tokens costs little more than one over a single token. Code repeats itself, and while a user types
what was suggested, the last answer is the next one too. A wrong guess costs time, but never changes the answer.
"""

from collections.abc import Iterator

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
from codetune.inference.constraints import ConstrainedLogits, Constraint, TokenFilter
from codetune.inference.requests import Request
from codetune.inference.sampling import Sampling

_GUESSED = 7
_LONGEST_MATCH = 6


class NextToken(LogitsProcessor):
    """Applies a lone request's constraint and its memory, and keeps the chances that result."""

    def __init__(self, request: Request, token_filter: TokenFilter) -> None:
        self._request = request
        self._token_filter = token_filter
        self._constrained = ConstrainedLogits(token_filter, [request.constraint])
        self._scores = torch.zeros(0)

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        scores = self._constrained(input_ids, scores)
        if memory := self._request.memory:
            written = input_ids[0, len(self._request.ids) :].tolist()
            scores[0] = memory.mixed(written, scores[0].cpu())
        self._scores = scores[0]
        return scores

    def chance_of(self, token: int) -> float:
        """Return a token's chance in the last step, among those that were allowed and before any temperature."""
        return float(self._scores.softmax(0)[token])

    def remembered(self, written: list[int]) -> list[int]:
        """Return the memory's guess at the next tokens."""
        if not self._request.memory:
            return []
        allowed = self._token_filter.allowed(Constraint() if written else self._request.constraint)
        return self._request.memory.guess(written, allowed.numpy(), _GUESSED)


def decode(
    model: CachedModel, request: Request, next_token: NextToken, sampling: Sampling, limit: int
) -> Iterator[int]:
    """Yield up to `limit` tokens."""
    processors = _processors(next_token, sampling)
    ids = list(request.ids)
    end = len(ids) + limit
    as_tensor = torch.from_numpy(
        np.array([ids + [0] * limit])
    )  # Converting all ids for each token would take too long.
    last_text = model.nearest(ids)[-2 * limit :]
    while len(ids) < end:
        if (rehearsed := model.rehearsed(ids)) is not None:
            guess = []
            logits = rehearsed[None].clone()
        else:
            guess = next_token.remembered(ids[len(request.ids) :]) or _guess(ids, last_text)
            guess = guess[: end - len(ids) - 1]
            logits = model.logits([*ids, *guess], len(guess) + 1, request.lasting).float().cpu().clone()
        for row, guessed in zip(logits, [*guess, None], strict=True):
            scores = processors(as_tensor[:, : len(ids)], row[None])[0]  # type: ignore[arg-type]
            token = _drawn(scores) if sampling.temperature else int(scores.numpy().argmax())
            as_tensor[0, len(ids)] = token
            ids.append(token)
            yield token
            if token != guessed:
                break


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
    """Return what followed the longest earlier occurrence of the last ids, in the prompt or in the last answer."""
    text = np.array([*ids[:-1], -1, *last_text])
    ends = np.flatnonzero(text[:-1] == ids[-1])
    for distance in range(1, min(_LONGEST_MATCH, len(ids))):
        longer = ends[(ends >= distance) & (text[ends - distance] == ids[-1 - distance])]
        if not len(longer):
            break
        ends = longer
    if not len(ends):
        return []
    following: list[int] = text[ends[-1] + 1 : ends[-1] + 1 + _GUESSED].tolist()
    return following[: following.index(-1)] if -1 in following else following
