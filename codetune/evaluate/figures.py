"""The figures of some typed gaps, with their intervals, and the gains of one way of asking over another."""

import statistics
from typing import NamedTuple

from codetune.evaluate import intervals
from codetune.evaluate.gaps import Gap
from codetune.evaluate.intervals import Estimate
from codetune.evaluate.typist import Offer, TypedGap


class Typing(NamedTuple):
    """Some gaps, as they were typed with one value of --min-confidence. `typed` has an entry for each gap."""

    gaps: list[Gap]
    typed: list[TypedGap]
    min_confidence: float

    @property
    def offers(self) -> list[list[Offer]]:
        return [typed.offers[self.min_confidence] for typed in self.typed]

    @property
    def saved(self) -> list[int]:
        """Return the characters that were saved in each gap. Taking a suggestion costs one key."""
        return [sum(len(offer.text) - 1 for offer in offers if offer.is_right) for offers in self.offers]

    @property
    def exact(self) -> list[bool]:
        return [typed.is_exact for typed in self.typed]

    @property
    def bits(self) -> list[float]:
        return [typed.bits or 0.0 for typed in self.typed]

    def first(self, count: int) -> "Typing":
        return Typing(self.gaps[:count], self.typed[:count], self.min_confidence)

    def characters_saved(self) -> Estimate:
        saved = self._per_character(self.saved)
        return saved._replace(low=max(saved.low, 0.0))

    def gain_over(self, other: "Typing") -> Estimate:
        """Return how much larger a share of the characters this typing saves than another of the same gaps."""
        assert [gap.middle for gap in self.gaps] == [gap.middle for gap in other.gaps]
        return self._per_character(
            [ours - theirs for ours, theirs in zip(self.saved, other.saved, strict=True)]
        )

    def right(self) -> float | None:
        """Return the share of the suggestions that were right, if any was shown."""
        marks = [offer.is_right for offers in self.offers for offer in offers]
        return statistics.fmean(marks) if marks else None

    def mean_length(self) -> float | None:
        """Return the mean length of the right suggestions. Wrong ones are not written to their end."""
        lengths = [len(offer.text) for offers in self.offers for offer in offers if offer.is_right]
        return statistics.fmean(lengths) if lengths else None

    def wait(self) -> float | None:
        """Return the median of the seconds that a suggestion took, once its file had been read."""
        waits = [wait for typed in self.typed for wait in typed.waits]
        return statistics.median(waits) if waits else None

    def exact_match(self) -> Estimate:
        return intervals.share(self.exact, [gap.file for gap in self.gaps])

    def bits_per_byte(self) -> Estimate:
        sizes = [len(gap.middle.encode()) for gap in self.gaps]
        bits = intervals.ratio(self.bits, sizes, [gap.file for gap in self.gaps])
        return bits._replace(low=max(bits.low, 0.0))

    def _per_character(self, values: list[int]) -> Estimate:
        sizes = [len(gap.middle) for gap in self.gaps]
        return intervals.share_of_sizes(values, sizes, [gap.file for gap in self.gaps])
