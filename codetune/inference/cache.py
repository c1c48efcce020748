"""Keeps the keys and values of the last texts, so that the start which the next one shares is not read again."""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from codetune.inference.rehearsal import Rehearsal, can_branch, shared_length

_SLOTS = 3
# For the texts that are not in use. Qwen2.5-Coder-7B takes 0.44 GiB for 8,192 tokens.
_SPARE_BYTES = 2 * 2**30
_WORTH_KEEPING = 128  # Tokens.
# Reusing less of a text is not worth it: with a cache, attention needs a mask, which doubles its work.
_SHARE_WORTH_REUSING = 0.1


def can_reuse_cache(model: Any) -> bool:
    """Tell whether a model's state after some tokens is the start of its state after more.

    That is not so for recurrent layers, nor for rotary positions that are scaled by the length of the text.
    """
    if not {"cache", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys():
        return False
    config = model.config.get_text_config(decoder=True)
    rope = str(getattr(config, "rope_parameters", ""))
    if "dynamic" in rope or "longrope" in rope or not hasattr(config, "num_attention_heads"):
        return False
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


@dataclass
class _Slot:
    """One cached text, with its keys and values."""

    ids: list[int] = field(default_factory=list)
    # Without a config, a sliding window keeps its past too, and can be cut back.
    cache: DynamicCache = field(default_factory=DynamicCache)
    lasting: int = 0  # How many of its first ids a later prompt may have again.

    def known(self, ids: list[int]) -> int:
        return shared_length(self.ids, ids)

    def size(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values, *_ in self.cache)


class CachedModel:
    """A model with the cache of a few texts, so that going back and forth between files has none read again."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._slots = [_Slot()]  # The one that was used last comes first.
        self.rehearsal: Rehearsal | None = None

    def nearest(self, ids: list[int]) -> list[int]:
        """Return the cached text that shares the longest start with these ids."""
        return self._nearest(ids).ids

    def known(self, ids: list[int]) -> int:
        """Return how many of the first ids the cache has."""
        return self._nearest(ids).known(ids)

    @torch.inference_mode()
    def logits(self, ids: list[int], count: int, lasting: int | None = None) -> torch.Tensor:
        """Return the logits after each of the last `count` ids, reading only what the cache lacks.

        `lasting` tells how many of the first ids a later prompt may have again. By default it is all of them.
        """
        slot = self._slot_for(ids)
        known = min(slot.known(ids), len(ids) - count)
        if known < _SHARE_WORTH_REUSING * len(ids):
            known = 0
        surplus = len(slot.ids) - known
        slot.ids = []  # A failure must not leave half a cache to be trusted.
        if not known:
            slot.cache = DynamicCache()
        elif surplus:
            slot.cache.crop(-surplus)
        new = torch.tensor([ids[known:]], device=self._model.device)
        logits: torch.Tensor = self._model(
            new, cache=slot.cache, use_cache=True, logits_to_keep=count
        ).logits[0]
        slot.ids = list(ids)
        slot.lasting = min(lasting or len(ids), len(ids))
        return logits

    def rehearse(self, ids: list[int], count: int, lasting: int | None, branches: bool) -> Rehearsal:
        """Read a text, and keep the logits after each of its last `count` ids."""
        logits = self.logits(ids, count, lasting).float().cpu()
        cache = _copy_of(self._slots[0].cache)
        self.rehearsal = Rehearsal(self._model, ids, cache, logits, branches and can_branch(self._model))
        return self.rehearsal

    def _nearest(self, ids: list[int]) -> _Slot:
        return max(self._slots, key=lambda slot: slot.known(ids))

    def _slot_for(self, ids: list[int]) -> _Slot:
        """Return the nearest slot, or a copy if `ids` would overwrite much of use. Drop old slots that overflow."""
        slot = self._nearest(ids)
        if slot.lasting - slot.known(ids) > _WORTH_KEEPING:
            slot = _Slot(slot.ids, _copy_of(slot.cache))
        others = [other for other in self._slots if other is not slot and other.ids][: _SLOTS - 1]
        while sum(other.size() for other in others) > _SPARE_BYTES:
            others.pop()
        self._slots = [slot, *others]
        return slot


def _copy_of(cache: DynamicCache) -> DynamicCache:
    """A layer replaces its tensors and never writes to them, so the copy can share them."""
    copied = copy.copy(cache)
    copied.layers = list(map(copy.copy, cache.layers))
    return copied
