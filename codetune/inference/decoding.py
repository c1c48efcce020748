"""Decodes one request on the cache of the last, and checks a guess at its next tokens in each pass.

A pass over a few tokens costs little more than one over a single token. Code repeats itself, and while a user types
what was suggested, the last answer is the next one too. A wrong guess costs time, but never changes the answer.
"""

from collections.abc import Iterator

import numpy as np
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from codetune.inference.cache import CachedModel
from codetune.inference.constraints import ConstrainedLogits
from codetune.inference.sampling import Sampling

_GUESSED = 7
_LONGEST_MATCH = 6


def decode(
    model: CachedModel, prompt: list[int], constrained: ConstrainedLogits, sampling: Sampling, limit: int
) -> Iterator[int]:
    """Yield up to `limit` tokens."""
    processors = _processors(constrained, sampling)
    ids = list(prompt)
    end = len(prompt) + limit
    last_text = model.ids[-2 * limit :]
    while len(ids) < end:
        guess = _guess(ids, last_text)[: end - len(ids) - 1]
        logits = model.logits([*ids, *guess], len(guess) + 1).float().cpu().clone()
        for row, guessed in zip(logits, [*guess, None], strict=True):
            scores = processors(torch.tensor([ids]), row[None])[0]  # type: ignore[arg-type]
            token = int(torch.multinomial(scores.softmax(0), 1) if sampling.temperature else scores.argmax())
            ids.append(token)
            yield token
            if token != guessed:
                break


def _processors(constrained: ConstrainedLogits, sampling: Sampling) -> LogitsProcessorList:
    """Return the steps that transformers' own `generate` applies to logits, in its order."""
    steps = LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        steps.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    steps.append(constrained)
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
