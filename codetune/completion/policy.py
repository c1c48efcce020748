"""How a model is asked for a completion. `tune` scores a policy and stores it, and `serve` takes it up."""

from dataclasses import dataclass

from codetune.inference.devices import has_cards

MIN_CONFIDENCE = 0.6


@dataclass(frozen=True)
class Policy:
    suffix: bool | None  # Whether the model sees the text after the cursor. None leaves that to its training.
    prompt_tokens: int
    retrieval_tokens: int  # For snippets of other files. With 0, a repository gives only its counts.
    min_confidence: float  # With 0, a completion has whole lines.


def policy_of(
    suffix: bool | None = None,
    prompt_tokens: int | None = None,
    retrieval_tokens: int | None = None,
    min_confidence: float | None = None,
) -> Policy:
    """Fill in what is usual on this machine. A CPU reads some hundred tokens a second, and a card many thousands."""
    if prompt_tokens is None:
        prompt_tokens = 8192 if has_cards() else 2048
    if retrieval_tokens is None:
        retrieval_tokens = 1024 if has_cards() else 0
    if min_confidence is None:
        min_confidence = MIN_CONFIDENCE
    return Policy(suffix, prompt_tokens, retrieval_tokens, min_confidence)
