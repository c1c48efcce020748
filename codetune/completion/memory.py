"""Mixes a model's next token with what followed the same tokens in the repository. It takes no room in the prompt."""

import math
from collections.abc import Hashable

import numpy as np
import torch

from codetune.arrays import Array
from codetune.retrieval.counts import LONGEST_CONTEXT, Counts, Followers

# A logistic regression on `features` gives the counts' share. `python -m benchmarks.mixing` fits it.
WEIGHTS = (-2.13, 1.38, -0.04, 0.59, 1.29, -2.5, 0.18, -1.03, -0.18, -0.17)


def features(followers: Followers, chances: torch.Tensor) -> list[float]:
    """Return the regression's inputs, in the order of WEIGHTS. They tell how far the counts can be trusted."""
    total = int(followers.counts.sum())
    favourite = int(followers.tokens[followers.counts.argmax()])
    return [
        1.0,  # For the intercept.
        math.log1p(followers.length),
        float(followers.length == 0),
        math.log(total),
        int(followers.counts.max()) / total,
        float(chances.max()),
        math.log(float(chances[favourite]) + 1e-6),  # The model's chance may be 0, which has no logarithm.
        math.log(len(followers.tokens)),
        float(followers.is_only_nearby),
        float(total == 1),
    ]


class RepositoryMemory:
    def __init__(self, counts: Counts, context: list[int], stops: list[int]) -> None:
        """`context` has the file's last ids before the answer. `stops` are the ids that end an answer."""
        self.counts = counts
        self._context = context[-LONGEST_CONTEXT:]
        self._stops = stops

    def mixed(self, written: list[int], scores: torch.Tensor) -> torch.Tensor:
        """Return the next token's scores: a weighted mean of the model's chances and the counts', as logarithms.

        `written` has the answer's ids so far. A token whose score is minus infinity stays ruled out.
        """
        followers = self.counts.followers([*self._context, *written], np.isfinite(scores.numpy()))
        if not len(followers.tokens):
            return scores
        chances = scores.softmax(0)
        weighted = zip(WEIGHTS, features(followers, chances), strict=True)
        odds = math.exp(sum(weight * feature for weight, feature in weighted))
        share_of_counts = odds / (1 + odds)
        log_chances = scores.log_softmax(0)
        mixed = log_chances + math.log1p(-share_of_counts)
        # Only the model knows when the answer is complete, so its chance of stopping stays as it is.
        mixed[self._stops] = log_chances[self._stops]
        chance_to_go_on = (1 - chances[self._stops].sum()).clamp(min=0)
        frequencies = torch.from_numpy(followers.counts / followers.counts.sum()).float()
        from_counts = share_of_counts * chance_to_go_on * frequencies
        tokens = torch.from_numpy(followers.tokens).long()
        mixed[tokens] = torch.logaddexp(mixed[tokens], from_counts.log())
        return mixed

    def state(self, written: list[int]) -> Hashable:
        return self.counts.tables, tuple([*self._context, *written][-LONGEST_CONTEXT:])

    def guess(self, written: list[int], allowed: Array, most: int) -> list[int]:
        return self.counts.continuation([*self._context, *written], allowed, most)
