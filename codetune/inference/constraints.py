"""Constrained decoding: a logits processor that masks the tokens which cannot come next."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import LogitsProcessor

from codetune.arrays import Array
from codetune.spy.prefix_state import State, advance, shape


@dataclass(frozen=True)
class Constraint:
    """What one sequence's next tokens must satisfy."""

    starts: tuple[str, ...] = ()  # If any, the text must go on with one of these.
    state: State | None = None  # While it writes SPy.


class TokenFilter:
    def __init__(self, texts: list[str], stops: list[int]) -> None:
        """`texts` has the text of each id; it is empty for a control token, and for a row that no token has."""
        self.texts, self._stops = texts, stops
        self.allowed = functools.lru_cache(1024)(self._allowed)

    def after(self, constraint: Constraint, token: int) -> Constraint:
        text = self.texts[token]
        starts = tuple(start[len(text) :] for start in constraint.starts if start.startswith(text))
        is_met = any(map(text.startswith, constraint.starts))
        state = constraint.state and (advance(constraint.state, text) or constraint.state)
        return replace(constraint, starts=() if is_met else starts, state=state)

    @functools.cached_property
    def _shapes(self) -> tuple[list[str], Array]:
        numbers: dict[str, int] = {}
        of_token = np.array([numbers.setdefault(shape(text), len(numbers)) for text in self.texts])
        return list(numbers), of_token

    def _allowed(self, constraint: Constraint) -> torch.Tensor:
        allowed = np.ones(len(self.texts), bool)
        if state := constraint.state:
            shapes, of_token = self._shapes
            allowed = np.array([bool(text) and advance(state, text) is not None for text in shapes])[of_token]
            allowed[self._stops] = state.may_end
        if constraint.starts:
            parts = {start[:end] for start in constraint.starts for end in range(1, len(start))}
            fits = np.array([text in parts or text.startswith(constraint.starts) for text in self.texts])
            allowed = allowed & fits if (allowed & fits).any() else fits
        return torch.from_numpy(allowed)


class ConstrainedLogits(LogitsProcessor):
    def __init__(self, token_filter: TokenFilter, constraints: list[Constraint]) -> None:
        self._token_filter, self._constraints, self._has_started = token_filter, constraints, False

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        if self._has_started:
            self._constraints = list(
                map(self._token_filter.after, self._constraints, input_ids[:, -1].tolist())
            )
        self._has_started = True
        allowed = torch.stack([self._token_filter.allowed(constraint) for constraint in self._constraints])
        scores.masked_fill_(~allowed.to(scores.device), -torch.inf)
        return scores
