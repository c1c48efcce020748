"""Guesses the encoding of a file that does not name one."""

import codecs
import logging

log = logging.getLogger(__name__)

_CANDIDATES = "utf_16 utf_16_le utf_16_be utf_32 cp1252 cp1251 cp1250 cp932 gb18030 cp949 cp950"


def guess_encoding(start: bytes, is_whole: bool = True) -> str:
    """The detector alone would garble UTF-8 that has one stray byte, and read French in cp1252 as cp1250."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(start, is_whole)
    is_wide = 4 * start.count(0, 0, 200) > len(start[:200])  # UTF-16 without a BOM is valid UTF-8 too.
    if 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")) and not is_wide:
        return "utf-8"
    from charset_normalizer import from_bytes

    sample = start if is_whole or is_wide else start[: start.rfind(b"\n") + 1]
    matches = from_bytes(sample, cp_isolation=_CANDIDATES.split(), preemptive_behaviour=False)
    best = min(matches, key=lambda m: (m.chaos, "cp1252" not in m.could_be_from_charset), default=None)
    return "utf-8" if best is None else "cp1252" if "cp1252" in best.could_be_from_charset else best.encoding


def warn_of_guess(name: str, encoding: str) -> None:
    """Short Chinese and Czech files are nearly always guessed wrong."""
    log.warning(
        "%s is not UTF-8, and %s is a guess. Check the text, and name the right --encoding.", name, encoding
    )
