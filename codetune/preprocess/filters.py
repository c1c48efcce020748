"""Quality filters, with the values of BigCode's pipeline for The Stack. Each returns its reason, or None."""

import string

from codetune.preprocess.settings import PreprocessSettings

_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()


def low_quality(text: str, settings: PreprocessSettings) -> str | None:
    return _long_lines(text, settings) or _few_letters(text, settings)


def _long_lines(text: str, settings: PreprocessSettings) -> str | None:
    lengths = list(map(len, text.splitlines()))
    if max(lengths) > settings.max_line_length:
        return "long_line"
    return "long_mean_line" if sum(lengths) > settings.max_mean_line_length * len(lengths) else None


def _few_letters(text: str, settings: PreprocessSettings) -> str | None:
    needed, data = settings.min_alphanumeric * len(text), text.encode()
    enough_in_ascii = len(data) - len(data.translate(None, _ALPHANUMERIC)) >= needed
    return None if enough_in_ascii or sum(map(str.isalnum, text)) >= needed else "low_alphanumeric"
