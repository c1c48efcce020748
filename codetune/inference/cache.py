"""Keeps the keys and values of the last prompt, so that the start which the next one shares is not read again."""

from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


def can_reuse_cache(config: Any) -> bool:
    """Tell whether a model's state after some tokens is the start of its state after more.

    That is not so for recurrent layers, nor for rotary positions that are scaled by the length of the text.
    """
    text_config = config.get_text_config(decoder=True)
    rope = str(getattr(text_config, "rope_parameters", ""))
    if "dynamic" in rope or "longrope" in rope or not hasattr(text_config, "num_attention_heads"):
        return False
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


class PromptCache:
    def __init__(self) -> None:
        self._ids: list[int] = []
        self._cache: DynamicCache | None = None

    def take(self, ids: list[int]) -> DynamicCache:
        """Return a cache of as many of these ids as are known, but never of the last, whose logits are needed.

        The cache is forgotten until it is given back, so that a failure cannot leave half of one.
        """
        cache = self._cache
        self._cache = None
        shared = 0
        for known, wanted in zip(self._ids, ids[:-1], strict=False):
            if known != wanted:
                break
            shared += 1
        if cache is None or not shared:
            return (
                DynamicCache()
            )  # Without a config, a sliding window keeps its past too, and can be cut back.
        if surplus := cache.get_seq_length() - shared:
            cache.crop(-surplus)
        return cache

    def give_back(self, ids: list[int], cache: DynamicCache) -> None:
        self._ids = ids[: cache.get_seq_length()]
        self._cache = cache
