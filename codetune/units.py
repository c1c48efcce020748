"""Parses and formats counts, sizes and durations."""

import re
from decimal import Decimal

_MULTIPLES = {"K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
_COUNT_LIMIT = 10**18  # A smaller count fits into 64 bits.
_SECONDS_IN = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def parse_count(text: str) -> int:
    """Read 1500, 1,500, 1_500, 1.5k, 500M or 2B."""
    plain = str(text).strip().upper().replace(",", "_")
    try:
        multiple = _MULTIPLES.get(plain[-1:])
        digits = plain[:-1] if multiple else plain
        number = Decimal(digits) * (multiple or 1)
        is_grouped_in_thousands = all(len(group) == 3 for group in digits.split("_")[1:])  # 1,5 is not 15.
        if abs(number) < _COUNT_LIMIT and number == int(number) and is_grouped_in_thousands:
            return int(number)
    except ArithmeticError:
        pass
    raise ValueError(f"{text!r} is not a whole number such as 1500, 500M or 2B.")


def parse_size(text: str) -> int:
    """Read 24GB, 24 GiB, 16000MB or 24, which counts as GB."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(?:([MGT])(I?)B?)?", text.strip().upper())
    if not found or not float(found[1]):
        raise ValueError(f"{text!r} is not a size such as 24GB.")
    number, prefix, is_binary = found.groups()
    base = 1024 if is_binary else 1000
    power = {"M": 2, "G": 3, "T": 4}[prefix or "G"]
    return int(float(number) * base**power)


def parse_duration(text: str) -> float:
    """Read 90s, 20m, 20 min, 1.5h or 1h30m, and return its seconds."""
    part = r"(\d{1,6}(?:\.\d+)?) ?(s|sec|m|min|h) ?"
    plain = text.strip().lower()
    seconds = 0.0
    if re.fullmatch(f"(?:{part})+", plain):
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(part, plain))
    if not seconds:
        raise ValueError(f"{text!r} is not a time such as 20m or 2h.")
    return seconds


def count_text(count: float) -> str:
    """Return a count in two figures, such as 31k, 500M or 25B."""
    rounded = float(f"{count:.2g}")
    for letter, multiple in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if rounded >= multiple:
            return f"{rounded / multiple:g}{letter}"
    return f"{rounded:g}"


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:  # Anything more would round to 1000.
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def duration_text(seconds: float) -> str:
    """Return a time in the largest unit of which it has at least 1.5, such as "80.0 min" or "2.5 h"."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"


def listing(names: list[str], most: int = 8) -> str:
    """Return the first names of a list for a message, with the number of the others."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
