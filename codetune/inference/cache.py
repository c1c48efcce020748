"""Keeps the keys and values of the last text, so that the start which the next one shares is not read again."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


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


class CachedModel:
    def __init__(self, model: Any) -> None:
        self.ids: list[int] = []  # Those that the cache has.
        self._model = model
        self._cache = DynamicCache()

    def known(self, ids: list[int]) -> int:
        """Return how many of the first ids the cache has."""
        pairs = enumerate(zip(self.ids, ids, strict=False))
        return next(
            (place for place, (ours, theirs) in pairs if ours != theirs), min(len(self.ids), len(ids))
        )

    @torch.inference_mode()
    def logits(self, ids: list[int], count: int) -> torch.Tensor:
        """Return the logits after each of the last `count` ids."""
        known = min(self.known(ids), len(ids) - count)
        surplus = len(self.ids) - known
        self.ids = []  # A failure must not leave half a cache to be trusted.
        if not known:
            # Without a config, a sliding window keeps its past too, and can be cut back.
            self._cache = DynamicCache()
        elif surplus:
            self._cache.crop(-surplus)
        new = torch.tensor([ids[known:]], device=self._model.device)
        logits: torch.Tensor = self._model(
            new, cache=self._cache, use_cache=True, logits_to_keep=count
        ).logits[0]
        self.ids = list(ids)
        return logits
