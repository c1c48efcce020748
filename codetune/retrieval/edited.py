"""Recognises the saved file that an editor is showing, so that its user is not handed the text that they replaced.

Most editors do not name the file, so its lines tell it. A licence and imports tell nothing, since siblings share them.
"""

import functools
import re
from collections.abc import Callable, Iterable

from codetune.retrieval.windows import CodeFile, code_lines

_NEAR = 12_000  # Characters on each side of the cursor.
_LINES = 40  # The nearest on each side.
_PROBES = 3  # The longest of them, by which the files are searched.
_SHORTEST_LINE = 8  # Characters. A line such as `}` is in every file.
_MOST_CANDIDATES = 50
# A file must hold this share of the nearest lines, or the larger share if there are none below the cursor.
_SHARE = 0.5
_SHARE_OF_ONE_SIDE = 0.75
# With no lines below the cursor, a file must also end within a few lines, or else hold all of many lines.
_LINES_TO_THE_END = 5
_MANY_LINES = 10
_LONG_COMMENT = re.compile(r'/\*.*?\*/|""".*?"""|<!--.*?-->', re.DOTALL)
_PREAMBLE = re.compile(
    r"""\s*(?:#|//|--|(?:import|from|use|using|package|require\w*)\b|(?:\w+ )?["'][^ ]+["']$)"""
)


def edited_files(prefix: str, suffix: str, files_with: Callable[[str], list[CodeFile]]) -> list[CodeFile]:
    """Return the files that share the most lines with the text around the cursor, if they share enough.

    They need not share all, since some were typed after saving. `files_with` finds the files that hold a line.
    """
    above = _telling(prefix.rpartition("\n")[0][-_NEAR:])[-_LINES:]
    below = _telling(suffix[:_NEAR].partition("\n")[2])[:_LINES]
    probes = sorted(below if below else above, key=len)[-_PROBES:]
    candidates = dict.fromkeys(file for probe in probes for file in files_with(probe)[:_MOST_CANDIDATES])
    shared = {file: _count_shared(file, above, below) for file in candidates}
    most = max(shared.values(), default=0)
    return [file for file, count in shared.items() if most and count == most]


def _count_shared(file: CodeFile, above: list[str], below: list[str]) -> int:
    """Return how many of the lines around the cursor a file holds, or 0 if it cannot be the edited file."""
    shared_above = _lines_in(file, above)
    count = len(shared_above) + len(_lines_in(file, below))
    if below:
        return count if count >= _SHARE * (len(above) + len(below)) else 0
    if count < _SHARE_OF_ONE_SIDE * len(above):
        return 0
    holds_all_of_many = count == len(above) and count >= _MANY_LINES
    return count if _ends_after(file, shared_above[-1]) or holds_all_of_many else 0


def parts_not_sent(file: CodeFile, prefix: str, suffix: str) -> list[str]:
    """An editor may send only part of a file. Return the saved text above that part, and the saved text below it."""
    above = _telling(prefix.rpartition("\n")[0][:_NEAR])
    below = _telling(suffix.partition("\n")[2][-_NEAR:])
    parts = []
    if above and above[0] in file.text:
        parts.append(file.text.partition(above[0])[0])
    if below and below[-1] in file.text:
        parts.append(file.text.rpartition(below[-1])[2])
    return parts


@functools.lru_cache(64)  # They stay the same while a line is typed.
def _telling(text: str) -> list[str]:
    """Return the lines that can tell one file from another: no comments, no imports, and none that is short."""
    lines = code_lines(_LONG_COMMENT.sub("", text))
    return [line for line in lines if len(line.strip()) >= _SHORTEST_LINE and not _PREAMBLE.match(line)]


def _lines_in(file: CodeFile, lines: Iterable[str]) -> list[str]:
    return [line for line in lines if line in file.text]


def _ends_after(file: CodeFile, line: str) -> bool:
    return len(code_lines(file.text.rpartition(line)[2])) <= _LINES_TO_THE_END
