"""A record of a gap, such as an editor logs: the text on both sides of the cursor, and what was written there."""

from collections.abc import Callable
from typing import NamedTuple


class GapRecord(NamedTuple):
    prefix: str
    middle: str
    suffix: str

    def edited(self, edit: Callable[[str], str]) -> "GapRecord":
        return GapRecord(*map(edit, self))

    def text(self) -> str:
        """Return all of it as one text. The marks between the parts tell two gaps in one file apart."""
        return "\x1e".join(self)
