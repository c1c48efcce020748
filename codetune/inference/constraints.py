"""Rules out, at each step of generation, the tokens that cannot come next."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import LogitsProcessor

from codetune.arrays import Array
from codetune.spy.prefix_state import State, advance, shape


@dataclass(frozen=True)
class Course:
    """What binds the next tokens of one sequence."""

    starts: tuple[str, ...] = ()  # If any, the text must go on with one of these.
    state: State | None = None  # While it writes SPy.


class Rules:
    def __init__(self, texts: list[str], stops: list[int]) -> None:
        """`texts` has the text of each id; it is empty for a control token, and for a row that no token has."""
        self.texts, self._stops = texts, stops
        self.allowed = functools.lru_cache(1024)(self._allowed)

    def after(self, course: Course, token: int) -> Course:
        text = self.texts[token]
        starts = tuple(start[len(text) :] for start in course.starts if start.startswith(text))
        is_met = any(map(text.startswith, course.starts))
        state = course.state and (advance(course.state, text) or course.state)
        return replace(course, starts=() if is_met else starts, state=state)

    @functools.cached_property
    def _shapes(self) -> tuple[list[str], Array]:
        numbers: dict[str, int] = {}
        of_token = np.array([numbers.setdefault(shape(text), len(numbers)) for text in self.texts])
        return list(numbers), of_token

    def _allowed(self, course: Course) -> torch.Tensor:
        allowed = np.ones(len(self.texts), bool)
        if state := course.state:
            shapes, of_token = self._shapes
            allowed = np.array([bool(text) and advance(state, text) is not None for text in shapes])[of_token]
            allowed[self._stops] = state.may_end
        if course.starts:
            parts = {start[:end] for start in course.starts for end in range(1, len(start))}
            fits = np.array([text in parts or text.startswith(course.starts) for text in self.texts])
            allowed = allowed & fits if (allowed & fits).any() else fits
        return torch.from_numpy(allowed)


class Steering(LogitsProcessor):
    def __init__(self, rules: Rules, courses: list[Course]) -> None:
        self._rules, self._courses, self._has_started = rules, courses, False

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        if self._has_started:
            self._courses = list(map(self._rules.after, self._courses, input_ids[:, -1].tolist()))
        self._has_started = True
        allowed = torch.stack([self._rules.allowed(course) for course in self._courses])
        scores.masked_fill_(~allowed.to(scores.device), -torch.inf)
        return scores
