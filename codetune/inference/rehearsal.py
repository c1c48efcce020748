"""Lets many answers share a few passes of the model, when most of what they will write is known.

One pass reads the known text. Answers that stray from it must wait, and the next pass takes one more token of them all.
They are branches of a tree, in which a mask lets each token see only its own ancestors.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

_LONGEST_BRANCH = 128  # Tokens. A prompt that differs by more is another text.
_GUESSING_FROM = 4  # Tokens of a branch. Most end sooner, and the few others would each take many passes.


class NotRehearsedError(Exception):
    """An answer has strayed. Ask for it again after `catch_up`."""


class _Node(NamedTuple):
    start: int  # How many ids of the rehearsed text come before the branch.
    branch: tuple[int, ...]  # Its last id is the node's own.

    @property
    def path(self) -> list["_Node"]:
        """Return the branch's nodes, up to and with this one."""
        return [_Node(self.start, self.branch[:end]) for end in range(1, len(self.branch) + 1)]


def shared_length(first: list[int], second: list[int]) -> int:
    """Return the length of the start that two texts have in common."""
    most = min(len(first), len(second))
    length = 0
    for step in (256, 16, 1):  # Comparing slices is far quicker than comparing id by id.
        while length + step <= most and first[length : length + step] == second[length : length + step]:
            length += step
    return length


def can_branch(model: Any) -> bool:
    """Tell whether a model takes positions and a mask as given, and has no sliding window, which our mask ignores."""
    layers = DynamicCache(config=model.config.get_text_config(decoder=True)).layers
    return model.is_backend_compatible() and all(type(layer) is DynamicLayer for layer in layers)


class Rehearsal:
    def __init__(
        self, model: Any, ids: list[int], cache: DynamicCache, logits: torch.Tensor, branches: bool
    ) -> None:
        """`ids` is the known text, and `cache` holds it. `logits` has a row for each of its last few ids.

        `branches` tells whether an answer that strays waits for `catch_up`, instead of running the model itself.
        """
        self._model = model
        self._ids = ids
        self._cache = cache
        self._branches = branches
        places = range(len(ids) - len(logits), len(ids))
        nodes = [_Node(place, (ids[place],)) for place in places]
        self._logits: dict[_Node, torch.Tensor] = dict(zip(nodes, logits, strict=True))
        self._columns: dict[_Node, int] = {}  # Where the cache has each node of a branch.
        self._wanted: list[_Node] = []
        # Answers are asked for again and overlap, so decoding notes here what it has chosen from some logits.
        self.choices: dict[Hashable, tuple[int, float]] = {}

    def logits(self, ids: list[int], guess: Callable[[], list[int]] = list) -> torch.Tensor | None:
        """Return the logits after these ids, or None if the caller must run the model itself.

        With branches, ids that have strayed are noted for `catch_up` and raise NotRehearsedError. `guess` tells how
        they may go on, so that one pass computes several of their tokens.
        """
        start = shared_length(self._ids, ids[:-1])
        node = _Node(start, tuple(ids[start:]))
        if node in self._logits:
            return self._logits[node]
        if not self._branches or len(node.branch) > _LONGEST_BRANCH:
            return None
        if len(node.branch) >= _GUESSING_FROM:
            node = _Node(start, (*node.branch, *guess()))
        self._wanted += node.path
        raise NotRehearsedError

    @torch.inference_mode()
    def catch_up(self) -> None:
        """Compute in one pass what the answers are waiting for."""
        nodes = [node for node in dict.fromkeys(self._wanted) if node not in self._columns]
        self._wanted = []
        if not nodes:
            return
        for node in nodes:
            self._columns[node] = len(self._ids) + len(self._columns)
        device = self._model.device
        logits = self._model(
            torch.tensor([[node.branch[-1] for node in nodes]], device=device),
            position_ids=torch.tensor([[node.start + len(node.branch) - 1 for node in nodes]], device=device),
            attention_mask=self._mask_of(nodes).to(device),
            cache=self._cache,
            use_cache=True,
        ).logits[0]
        self._logits.update(zip(nodes, logits.float().cpu(), strict=True))

    def _mask_of(self, nodes: list[_Node]) -> torch.Tensor:
        """Return the additive mask that shows each node only its own branch and the text before that."""
        dtype = self._model.dtype
        columns = len(self._ids) + len(self._columns)
        mask = torch.full((len(nodes), columns), torch.finfo(dtype).min, dtype=dtype)
        for row, node in enumerate(nodes):
            mask[row, : node.start] = 0
            mask[row, [self._columns[ancestor] for ancestor in node.path]] = 0
        return mask[None, None]
