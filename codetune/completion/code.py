"""The code around a cursor, and what is left of it when it must fit in fewer tokens."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

CountTokens = Callable[[str], int]

_CHARACTERS_PER_TOKEN = 12  # No more text than this is looked at, for each token that there is room for.
# What the text at the cursor keeps of the room, however many other files there are.
_SHARE_OF_PREFIX = 0.5
_SHARE_OF_SUFFIX = 0.125
_MOST_OF_ONE_FILE = 0.25
_LINE_TOKENS = 64  # The cursor's line gets its room in such steps, so that typing it moves no cut.
# Of the prefix's room. A line that needs more is cut together with the text above.
_MOST_FOR_THE_LINE = 0.125
_WHOLE_LINE = re.compile(r"(?<=\n)(?P<indent>[ \t]*+)(?P<first>\S).*\n")


@dataclass(frozen=True)
class Code:
    """What an editor sends."""

    prefix: str
    suffix: str | None = None
    # Other files, or parts of them, with their paths. The last matter most.
    others: Sequence[tuple[str, str]] = ()
    path: str | None = None
    repo: str | None = None

    @property
    def cursor_line(self) -> str:
        return self.prefix.rpartition("\n")[2]

    @property
    def rest_of_line(self) -> str:
        return (self.suffix or "").partition("\n")[0]


def cleaned(code: Code) -> Code:
    """Return the code with newlines for line breaks, as in training."""

    def plain(text: str) -> str:
        return text.replace("\r\n", "\n").replace("\r", "\n")

    return replace(
        code,
        prefix=plain(code.prefix.removeprefix("\ufeff")),
        suffix=code.suffix and plain(code.suffix),
        others=[(path, plain(text)) for path, text in code.others if text],
    )


def fitted(code: Code, room: int, count: CountTokens, count_header: CountTokens) -> Code:
    """Return what fits of the code in `room` tokens. The other files take theirs first, then suffix, then prefix.

    `count_header` gives the tokens that introduce a file of some path.
    """
    longest = room * _CHARACTERS_PER_TOKEN
    above = code.prefix.removesuffix(code.cursor_line)
    line_tokens = count(code.cursor_line[-longest:])
    prefix_tokens = count(above[-longest:]) + line_tokens
    suffix_tokens = count((code.suffix or "")[:longest])
    texts = [code.prefix, code.suffix or "", *(text for _, text in code.others)]
    if sum(map(len, texts)) <= longest:
        others_tokens = sum(count_header(path) + count(text) for path, text in code.others)
        if prefix_tokens + suffix_tokens + others_tokens <= room:
            return code

    suffix_share = min(suffix_tokens, int(_SHARE_OF_SUFFIX * room))
    reserved = suffix_share + min(prefix_tokens, int(_SHARE_OF_PREFIX * room))
    others: list[tuple[str, str]] = []
    left = room
    for path, text in reversed(code.others):
        shown = _start_within(text, int(_MOST_OF_ONE_FILE * room), count)
        tokens = count_header(path) + count(shown)
        if left - tokens < reserved or not shown:
            break
        others.insert(0, (path, shown))
        left -= tokens

    # The suffix gets what the prefix leaves, rounded down to steps so that its end does not move at each keystroke.
    step = max(int(_SHARE_OF_SUFFIX * room), 1)
    spare = left - prefix_tokens
    suffix_room = suffix_tokens if suffix_tokens <= spare else max(spare // step * step, suffix_share)
    suffix = code.suffix and _start_within(code.suffix, suffix_room, count)

    prefix_room = left - count(suffix or "")
    is_whole = prefix_tokens <= prefix_room and len(code.prefix) <= longest
    prefix = code.prefix if is_whole else _shortened_prefix(code, prefix_room, line_tokens, count)
    return replace(code, prefix=prefix, suffix=suffix, others=others)


def _shortened_prefix(code: Code, room: int, line_tokens: int, count: CountTokens) -> str:
    """Return an end of the prefix that fits in `room`. The cursor's line has `line_tokens`."""
    line_room = _LINE_TOKENS * (line_tokens // _LINE_TOKENS + 1)
    if line_room > _MOST_FOR_THE_LINE * room:
        return _end_within(code.prefix, room, count)
    above = code.prefix.removesuffix(code.cursor_line)
    return _end_within(above, room - line_room, count) + code.cursor_line


def newest_within(
    others: Sequence[tuple[str, str]], room: int, count: CountTokens, count_header: CountTokens
) -> list[tuple[str, str]]:
    """Return the newest of an editor's other files that fit beside the full shares of the prefix and the suffix.

    The prompt then opens with the same ones wherever the cursor is, and they can be read ahead.
    """
    left = int((1 - _SHARE_OF_PREFIX - _SHARE_OF_SUFFIX) * room)
    chosen: list[tuple[str, str]] = []
    for path, text in reversed(others):
        shown = _start_within(text, int(_MOST_OF_ONE_FILE * room), count)
        left -= count_header(path) + count(shown)
        if left < 0:
            break
        chosen.insert(0, (path, shown))
    return chosen


def end_of(text: str, most: int, fewest: int) -> str:
    """Return the end of a text, of between `fewest` and `most` characters. A text within `most` is returned whole.

    The first line is chosen by its content and not by its position. The start thus stays on the same line while the
    user types, and the model's cache stays good.
    """
    if len(text) <= most:
        return text

    def rank(line: re.Match[str]) -> tuple[bool, int, int]:
        """The lowest wins: a line that opens with a letter, then the least indented, then by its hash."""
        return not line["first"].isalpha(), len(line["indent"]), zlib.crc32(line[0].encode())

    first = min(_WHOLE_LINE.finditer(text, len(text) - most, len(text) - fewest), key=rank, default=None)
    return text[first.start() :] if first else text[-max(most, 1) :]


def _end_within(text: str, tokens: int, count: CountTokens) -> str:
    """Return an end of the text that fits in `tokens`. Up to half of it is given up for a start that stays put."""
    size = min(len(text), max(tokens, 1) * _CHARACTERS_PER_TOKEN)
    while size > 1 and (found := count(text[-size:])) > tokens:
        size = max(size * tokens // found, 1)
    return end_of(text, most=size, fewest=size // 2)


def _start_within(text: str, tokens: int, count: CountTokens) -> str:
    """Return the first lines that fit, or a part of the very first if that is too long."""
    size = min(len(text), tokens * _CHARACTERS_PER_TOKEN)
    while size and (found := count(text[:size])) > tokens:
        size = size * tokens // found
    if size == len(text):
        return text
    whole_lines, line_break, part_of_a_line = text[:size].rpartition("\n")
    return whole_lines + line_break if line_break else part_of_a_line
