"""Keeps a run within --time. If the steps are too slow, the schedule moves on faster, and so still ends properly."""

import itertools
import math
import statistics
import time
from collections import deque

from codetune.units import parse_duration

_STEPS_TIMED = 9  # Their median ignores a step that compiled or followed a checkpoint.
_FEWEST_TIMED = 3


class Pace:
    def __init__(self, allowed: str | None, planned: int) -> None:
        """`allowed` is --time, such as "2h", or None for no limit. `planned` is the run's number of steps."""
        self._deadline = time.monotonic() + (parse_duration(allowed) if allowed else math.inf)
        self._planned = planned
        self._ends: deque[float] = deque(maxlen=_STEPS_TIMED + 1)
        self._fraction = 0.0  # Skipping that is due but not yet done, since only whole steps can be skipped.

    def affordable_steps(self) -> float:
        """Note that a step has ended, and return how many more the time allows, up to the planned number."""
        now = time.monotonic()
        self._ends.append(now)
        if now >= self._deadline:
            return 0
        if len(self._ends) <= _FEWEST_TIMED:
            return self._planned
        seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(self._ends))
        return min((self._deadline - now) / max(seconds, 1e-9), self._planned)

    def steps_to_skip(self, left: int, affordable: int) -> int:
        """Return how many steps of the schedule to skip now, if it has `left` to go and time for `affordable`.

        The skipping is spread evenly. With 10 left and time for 4, the 6 too many are shared among 5 moments: now,
        and after each of the 4.
        """
        if left <= affordable:
            return 0
        if not affordable:
            return left
        self._fraction += (left - affordable) / (affordable + 1)
        skipped = min(int(self._fraction), left - 1)
        self._fraction -= skipped
        return skipped
