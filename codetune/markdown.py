"""Markdown for cards, in which a user's text stays text."""

import re
from collections.abc import Iterable, Sequence


def code(value: object) -> str:
    """Return a value as a code span that no name or template can break out of, even in a table."""
    printable = (character if character.isprintable() else repr(character)[1:-1] for character in str(value))
    text = "".join(printable).replace("|", "\\|")
    most_backticks = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (most_backticks + 1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
