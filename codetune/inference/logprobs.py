"""Reads the chance of a backend's text from the `logprobs` of llama-server or of vLLM."""

import math
from collections.abc import Iterator
from typing import Any

TOP_TOKENS = 20  # The most that vLLM gives by default.
_LARGEST_EXPONENT = 50  # It keeps math.exp from overflowing.


class Chances:
    """Both servers give a token's chance among all tokens. This gives its chance among those that were allowed."""

    def __init__(self, starts: tuple[str, ...]) -> None:
        self._starts = starts  # The text must go on with one of these.

    def of(self, choice: dict[str, Any]) -> float:
        """Return the chance of the next piece of a stream, and shorten the required starts by that piece."""
        chance = 1.0
        for token, logprob, top in _tokens_in(choice.get("logprobs") or {}):
            chance *= self._among_allowed(token, logprob, top) if self._starts else math.exp(logprob)
            is_met = any(map(token.startswith, self._starts))
            rests = tuple(start[len(token) :] for start in self._starts if start.startswith(token))
            self._starts = () if is_met else rests
        return chance

    def _among_allowed(self, token: str, logprob: float, top: dict[str, float]) -> float:
        """Return the token's share of the chance that it and its allowed rivals in `top` have together."""
        rivals = [value for text, value in top.items() if text != token and self._is_allowed(text)]
        return 1 / (1 + sum(math.exp(min(value - logprob, _LARGEST_EXPONENT)) for value in rivals))

    def _is_allowed(self, text: str) -> bool:
        return bool(text) and any(text.startswith(start) or start.startswith(text) for start in self._starts)


def _tokens_in(logprobs: dict[str, Any]) -> Iterator[tuple[str, float, dict[str, float]]]:
    """Yield each token with its log-chance, and with those of the likeliest tokens in its place."""
    for step in logprobs.get("content") or []:  # llama-server's.
        top = {rival["token"]: rival["logprob"] for rival in step["top_logprobs"]}
        yield step["token"], step["logprob"], top
    if logprobs.get("tokens"):  # vLLM's.
        yield from zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
