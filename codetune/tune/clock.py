"""The time that `--time` has left."""

import math
import time


class Clock:
    def __init__(self, allowed: float | None) -> None:
        self.allowed = allowed or math.inf  # Seconds.
        self._started = time.monotonic()

    @property
    def used(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.allowed - self.used

    def set_back(self, seconds: float) -> None:
        self._started += seconds
