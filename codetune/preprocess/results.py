"""What the functions of this package return, beside a manifest."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Forecast:
    """What a run is expected to do. A sample holds fewer of the duplicates than the whole source does."""

    sampled: int  # Documents, on which the rest is based.
    documents: int
    dropped: dict[str, int]
    tokens: int
    disk: int  # Bytes, at the peak.
    seconds: float
    workers: int
    languages: dict[str, int] = field(default_factory=dict)  # Tokens.
    choices: dict[str, str] = field(default_factory=dict)  # A line for each automatic choice.
    share_read: float = 1.0  # Of the source, before --max-tokens or --limit ends the reading.


@dataclass(frozen=True)
class Saving:
    tokenizer: str
    documents: int
    python_tokens: int
    spy_tokens: int

    @property
    def saved(self) -> float:
        return 1 - self.spy_tokens / self.python_tokens


@dataclass(frozen=True)
class Removal:
    documents: int  # That left the ledger.
    stored: int  # Those of them that had tokens in the shards.
    tokens: int
    copies: dict[str, int]  # Stored copies in other repositories. They were removed only with `with_copies`.
    unmatched: list[str]  # Names that no document had.
    fingerprint: str
