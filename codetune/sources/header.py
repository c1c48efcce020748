"""The names of a file's columns, which are looked up in any letter case."""

import re
from dataclasses import dataclass
from typing import NoReturn

from codetune.errors import CodetuneError
from codetune.redaction import redact

FIELD = re.compile(r"\{([^{}\n]+)\}")  # In a pattern such as '{a} {b}'.
_MOST_LISTED = 40  # Columns in a message.
_LONGEST_LISTED = 60  # Characters of each.


@dataclass(frozen=True)
class Header:
    names: list[str]
    file: str
    lists: tuple[str, ...] = ()  # The columns that are known to hold lists.

    def find(self, spellings: str) -> list[str]:
        """Return the columns that have any of the space-separated spellings, in the order of those."""
        return [
            name for key in spellings.split() for name in dict.fromkeys(self.names) if key_of(name) == key
        ]

    def named(self, wanted: str) -> str:
        found = [wanted] if wanted in self.names else self.find(key_of(wanted))
        return found[0] if found else self.refuse(f"has no column {wanted!r}", "Name one of them")

    def named_or_pattern(self, wanted: str) -> str:
        if wanted in self.names or not FIELD.search(wanted):
            return self.named(wanted)
        return FIELD.sub(lambda found: f"{{{self.named(found[1])}}}", wanted)

    def only(self, candidates: list[str], what: str, flag: str) -> str:
        """Return the one candidate. Refuse the file if it has none or several, and name the `flag` that settles it."""
        if len(candidates) > 1:
            self.refuse(f"could hold its {what} in {' or '.join(candidates)}", f"Choose with {flag}")
        return (
            candidates[0] if candidates else self.refuse(f"has no column of {what}", f"Name it with {flag}")
        )

    def refuse(self, problem: str, cure: str) -> NoReturn:
        raise CodetuneError(f"{self.file} {problem}; its columns are: {listed(self.names)}. {cure}.")


def listed(names: list[str]) -> str:
    """Return column names for a message. They are redacted, since in a file without a header they are data."""
    return ", ".join(redact(name)[:_LONGEST_LISTED] for name in names[:_MOST_LISTED]) or "none"


def key_of(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())
