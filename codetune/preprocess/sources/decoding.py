"""Names the encoding of a file that does not say."""

import codecs

_SAVED_BY_PEOPLE = [
    "utf_16",
    "utf_16_le",
    "utf_16_be",
    "utf_32",
    "cp1252",
    "cp1251",
    "cp1250",
    "cp932",
    "gb18030",
    "cp949",
    "cp950",
]


def guess_encoding(start: bytes, is_whole: bool = True) -> str | None:
    """None if nothing fits. A stray byte in UTF-8 must cost one record, not garble all the others."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(start, is_whole)
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    is_wide = 4 * start.count(0, 0, 200) > len(start[:200])  # UTF-16 without a BOM is valid UTF-8 too.
    if 2 * text.count("\ufffd") <= beyond_ascii and not is_wide:
        return "utf-8"
    import charset_normalizer

    sample = start if is_whole or is_wide else start[: start.rfind(b"\n") + 1]
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_SAVED_BY_PEOPLE, preemptive_behaviour=False)
    best = min(matches, key=lambda m: (m.chaos, "cp1252" not in m.could_be_from_charset), default=None)
    if best is None:
        return None
    return "cp1252" if "cp1252" in best.could_be_from_charset else best.encoding
