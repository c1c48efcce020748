"""Stops at a corpus that could be meant in two ways, until a flag says which."""

from collections import Counter
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from codetune.errors import CodetuneError

_SHARE_THAT_ONLY_MENTIONS = 0.05  # Up to this many documents may spell a control token by chance.


class AmbiguousCorpusError(CodetuneError):
    """A flag must say how the corpus is meant."""


class Consents(NamedTuple):
    """Which of the questions the user has answered with a flag. It changes no token, so it is not in the recipe."""

    control_tokens: bool
    unlisted_tools: bool


def count_doubts(records: pa.Table) -> Counter[str]:
    """Count the kept documents, those that spell a control token, and those whose tools the template leaves out."""
    kept = records.filter(pc.field("dropped").is_null())
    changes = pc.list_flatten(kept["changes"])
    return Counter(
        kept=len(kept),
        spelled=pc.sum(kept["spells_control"], min_count=0).as_py(),
        unlisted_tools=pc.sum(pc.equal(changes, "tools_not_listed"), min_count=0).as_py(),
    )


def refuse_ambiguous(doubts: Counter[str], consents: Consents) -> None:
    """Raise an error if the counts from `count_doubts` leave a question that no flag in `consents` answers."""
    if doubts["spelled"] > _SHARE_THAT_ONLY_MENTIONS * doubts["kept"] and not consents.control_tokens:
        raise AmbiguousCorpusError(
            f"{doubts['spelled'] / doubts['kept']:.0%} of the documents open or end with one of the tokenizer's "
            "control tokens. If they were formatted for this model, pass --control-tokens keep. "
            "If they only mention those tokens, pass --control-tokens text."
        )
    if doubts["unlisted_tools"] and not consents.unlisted_tools:
        raise AmbiguousCorpusError(
            "The template has no place for a conversation's list of tools, so calls would be trained without it. "
            "Pass --template chatml, or if the messages describe the tools, --allow-unlisted-tools."
        )
