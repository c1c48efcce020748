"""Constrained decoding: a logits processor that masks the tokens which cannot come next."""

import bisect
import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import LogitsProcessor

from codetune.arrays import Array
from codetune.spy.prefix_state import State, advance, shape

_LONGEST = 256  # Characters in a token.


@dataclass(frozen=True)
class Constraint:
    """What one sequence's next tokens must satisfy."""

    starts: tuple[str, ...] = ()  # If any, the text must go on with one of these.
    state: State | None = None  # While it writes SPy.
    healed: int = 0  # The first characters of `starts` repeat the prompt's last. `state` is that after them.
    # Placeholders that the user would see. With a state, they are banned only in strings and comments.
    banned: frozenset[str] = frozenset()


class TokenFilter:
    def __init__(self, texts: list[str], stops: list[int]) -> None:
        """`texts` has the text of each id, which is empty for control tokens and unused ids. `stops` end an answer."""
        self.texts = texts
        self._stops = stops
        self._in_state = functools.lru_cache(1024)(self._allowed_in_state)
        # This is cached because half of all tokens fit a start that is a space, and each must be checked.
        self._with_starts = functools.lru_cache(128)(self._allowed_with_starts)
        self._by_text = sorted(range(len(texts)), key=texts.__getitem__)

    def after(self, constraint: Constraint, token: int) -> Constraint:
        """Return what the constraint asks of the tokens after this one."""
        text = self.texts[token]
        starts = tuple(start[len(text) :] for start in constraint.starts if start.startswith(text))
        is_met = any(map(text.startswith, constraint.starts))
        state = constraint.state
        if state:  # A token that SPy does not allow leaves the state as it was.
            state = advance(state, text[constraint.healed :]) or state
        healed = max(constraint.healed - len(text), 0)
        return replace(constraint, starts=() if is_met else starts, state=state, healed=healed)

    @functools.cached_property
    def _shapes(self) -> tuple[list[str], Array]:
        """Return the distinct shapes of the tokens, and each token's index among them."""
        numbers: dict[str, int] = {}
        of_token = np.array([numbers.setdefault(shape(text), len(numbers)) for text in self.texts])
        return list(numbers), of_token

    def allowed(self, constraint: Constraint) -> torch.Tensor:
        """Return a mask of the tokens that may come next."""
        if not constraint.starts:
            return self._in_state(constraint.state, constraint.banned)
        return self._with_starts(constraint)

    def _allowed_with_starts(self, constraint: Constraint) -> torch.Tensor:
        """Allow the tokens that fit a start, show no banned placeholder, and are valid SPy if there is a state.

        If there are none, allow all that fit a start, or else only the stops.
        """
        fitting = self._fitting(constraint.starts)
        state = constraint.state
        new_texts = {token: self.texts[token][constraint.healed :] for token in fitting}
        if state:
            valid = [token for token, text in new_texts.items() if advance(state, text, constraint.banned)]
        else:
            valid = [token for token, text in new_texts.items() if not _holds(text, constraint.banned)]
        allowed = torch.zeros(len(self.texts), dtype=torch.bool)
        allowed[valid or fitting or self._stops] = True
        return allowed

    def starting_with(self, text: str) -> list[int]:
        return self._between(text, f"{text}\U0010ffff")  # That is the last character of Unicode.

    def _fitting(self, starts: tuple[str, ...]) -> list[int]:
        """Return the tokens that are the start of one of these texts, or start with one."""
        prefixes = {start[:end] for start in starts for end in range(1, min(len(start), _LONGEST))}
        parts = {prefix for prefix in prefixes if self._between(prefix, prefix)}  # Those that are a token.
        if len(starts) == 1 and starts[0].isspace() and parts:
            # Of an indentation, allow only the longest parts. A model that picks a short one wants to indent less,
            # and would then be forced to add stray spaces.
            fewest = min(len(starts[0]) - 1, max(map(len, parts)))
            parts = {part for part in parts if len(part) >= fewest}
        shorter = [token for part in parts for token in self._between(part, part)]
        return shorter + [token for start in starts for token in self.starting_with(start)]

    def _between(self, low: str, high: str) -> list[int]:
        """Return the tokens whose texts sort from `low` to `high`, both included."""
        order = self._by_text
        key = self.texts.__getitem__
        return order[bisect.bisect_left(order, low, key=key) : bisect.bisect_right(order, high, key=key)]

    def _allowed_in_state(self, state: State | None, banned: frozenset[str]) -> torch.Tensor:
        """Return a mask of the tokens that are valid in a state of SPy's lexer, and show no banned placeholder."""
        if state is None:
            return torch.tensor([not _holds(text, banned) for text in self.texts])
        # Tokens that differ only in their words share a shape, and one check serves them all.
        shapes, of_token = self._shapes
        by_shape = np.array([bool(text) and advance(state, text, banned) is not None for text in shapes])
        allowed = by_shape[of_token]
        allowed[self._stops] = state.may_end
        return torch.from_numpy(allowed)


def _holds(text: str, placeholders: frozenset[str]) -> bool:
    return "<" in text and any(placeholder in text for placeholder in placeholders)


class ConstrainedLogits(LogitsProcessor):
    """Applies one constraint to each row of a batch, and moves it on by the row's last token at each step."""

    def __init__(self, token_filter: TokenFilter, constraints: list[Constraint]) -> None:
        self._token_filter = token_filter
        self._constraints = constraints
        self._has_started = False

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        if self._has_started:
            last_tokens = input_ids[:, -1].tolist()
            self._constraints = list(map(self._token_filter.after, self._constraints, last_tokens))
        self._has_started = True
        allowed = torch.stack([self._token_filter.allowed(constraint) for constraint in self._constraints])
        scores.masked_fill_(~allowed.to(scores.device), -torch.inf)
        return scores
