"""What a model is asked, in ids, and how its answer ended."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from codetune.arrays import Array
from codetune.inference.constraints import Constraint


class Memory(Protocol):
    """Knows how a text may go on, apart from the model. `written` has the answer's ids so far."""

    def mixed(self, written: list[int], scores: torch.Tensor) -> torch.Tensor: ...

    def state(self, written: list[int]) -> Hashable:
        """Return what decides the mixture, beside the scores."""

    def guess(self, written: list[int], allowed: Array, most: int) -> list[int]: ...


@dataclass(frozen=True)
class Request:
    ids: list[int]
    constraint: Constraint
    is_chat: bool = False  # In code, any control token ends the answer.
    lasting: int | None = None  # How many of the first ids the next prompt may have again, if not all.
    wants_chances: bool = False  # A backend works them out only if it is asked.
    memory: Memory | None = field(default=None, compare=False)


class Ending(NamedTuple):
    tokens: int
    has_ended: bool  # By itself.
    cached: int = 0  # The tokens of the prompt that did not have to be read, as far as is known.
