"""--where COLUMN=VALUE, which selects records."""

import contextlib
from collections import defaultdict

from codetune.errors import UsageError

_TRUTH = {"true": True, "false": False}


def parse_conditions(pairs: tuple[str, ...]) -> dict[str, list[str]]:
    """Return the values that are wanted of each column."""
    conditions = defaultdict(list)
    for pair in pairs:
        column, equals, value = pair.partition("=")
        column = column.strip()
        is_other_operator = column.endswith(("!", "<", ">")) or value.startswith("=")
        if not (equals and column) or is_other_operator:
            raise UsageError(f"--where takes COLUMN=VALUE, and only tests for equality, not {pair!r}.")
        conditions[column].append(value)
    return dict(conditions)


def is_among(cell: object, wanted: list[str]) -> bool:
    """Tell whether a cell, or an item of a list, has one of the values. JSON's `true` equals a CSV's `True` and 1."""
    if isinstance(cell, list):
        return any(is_among(item, wanted) for item in cell)
    return _comparable(cell) in map(_comparable, wanted)


def _comparable(value: object) -> object:
    """Return a value as a boolean, a whole number or else a text, so that its usual spellings are equal."""
    text = "" if value is None else str(value).strip()
    if text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    # `3.0` is what pandas saves of 3, but `3.10` is another version than `3.1`.
    digits = text.removesuffix(".0")
    with contextlib.suppress(ValueError):
        number = int(digits)
        if str(number) == digits:  # `007` stays a text.
            return number
    return text
