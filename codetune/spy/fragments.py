"""Finds the lines of Python in what an editor sends: a text that starts anywhere, and may be broken above its end."""

import itertools
import keyword
import re
from typing import NamedTuple

from codetune.spy.grammar import CLOSERS, depth_change
from codetune.spy.literals import Lifted, lift, literal_count

_KEYWORD = rf"(?:{'|'.join([*keyword.kwlist, 'match', 'case', 'type'])})\b"
# Two words in a row, or a sign that Python lacks. A last word may yet become a keyword.
NO_PYTHON = re.compile(rf"\b(?!{_KEYWORD})\w++ ++(?!{_KEYWORD}|[a-z]+\Z)\w|[$?`\0]|!(?!=|\Z)")
_STATEMENT = re.compile(
    r"\s*(?:async +)?(?:def|class|return|import|from +\S+ +import|try|except|finally|elif|while|with|del|assert|"
    r"pass|raise|break|continue|global|nonlocal)\b(?!\Z)"
)
_OTHER_LANGUAGE = re.compile(
    r"^\s*(?://[ /]?\D|/\*|</?\w+[ >]|"
    r"(?:const|let|var|func|function|fn|package|public|private|static|void|int|use|SELECT)"
    rf" +(?!{_KEYWORD})[\w*])|[\w)] +\{{\s*$(?<!return \{{)(?<!yield \{{)(?<!in \{{)(?<!or \{{)(?<!else \{{)"
    r"|\)\{|;\s*$|=>|&&|\|\|"
)
# YAML, TOML, JSON, shell, CMake, Lua and Ruby. Python has such lines too, but rarely.
_SETTINGS_OR_SCRIPT = re.compile(
    rf"^\s*(?:(?:- +)?(?!{_KEYWORD})[a-z]\w*(?:-[\w-]+:|:\s*$)|- +[\w-]+: |\[\[?[a-z][\w.-]*\]\]?\s*$|"
    r"(?:fi|done|esac|end|do|end\w+\(\))\s*$|(?:local|echo|export|set|cd|mkdir) +[-\w/\"])|"
    r"[:=] (?:true|false|null),?\s*$|\$[\w{(]|\bthen\s*$"
)
_ONLY_PYTHON = re.compile(
    r"\s*(?:(?:async +)?(?:def \w+ *\(.*[:,(]|(?:class|if|elif|else|for|while|with|try|except)\b.*:)[\s#]*$|"
    r"from +[\w.]+ +import |import +[a-z_][\w.]*\s*$|self\.\w+ = [^;]*$)"
)
_MOST_BROKEN_STRINGS = 50


class Line(NamedTuple):
    """A logical line. `text` is a skeleton without its first indentation, and may have line breaks."""

    indent: int
    text: str
    literals: list[str]
    unseen: int = 0  # Its first characters are this many brackets that opened before the text did.


def lift_fragment(text: str) -> Lifted:
    """Without lines whose string never closes, nor the end of a docstring in which the text starts."""
    lifted = _lift_whole_lines(text)
    quotes = re.search("\"\"\"|'''", text)
    if quotes and (
        prose := len(NO_PYTHON.findall(lifted.skeleton.partition("\n")[2])) + _opens_with_prose(text, quotes)
    ):
        other = _lift_whole_lines(text[quotes.end() :].partition("\n")[2])
        if "\n" in text[quotes.end() :] and len(NO_PYTHON.findall(other.skeleton)) < prose:
            return other
    return lifted


def _opens_with_prose(text: str, quotes: re.Match[str]) -> bool:
    """Tell whether the first triple quotes directly follow a sentence, as none that open a string can."""
    return re.search(r"(?:\w{3}|\.)\Z", text[max(quotes.start() - 3, 0) : quotes.start()]) is not None


def _lift_whole_lines(text: str) -> Lifted:
    skeleton = ""
    literals = list[str]()
    for _ in range(_MOST_BROKEN_STRINGS):
        lifted = lift(text)
        skeleton = skeleton + lifted.skeleton
        literals = literals + lifted.literals
        broken = re.search(r"(?<!\\)\n", lifted.unclosed)
        if not broken or lifted.unclosed.startswith(('"""', "'''")):
            break
        skeleton = f"{skeleton}?"
        text = lifted.unclosed[broken.start() :]
    return Lifted(skeleton, literals, lifted.unclosed)


def language_of(skeleton: str) -> str:
    """python, other or prose, by what most lines show. The first may be the end of a comment, so it shows less."""
    first, *later = (line[-300:] for line in skeleton.split("\n"))
    if later and later[0].strip() == "#":
        first = ""
    lines = [line for line in (first, *later) if line.strip(" \t#")]
    ours = sum(map(bool, map(_ONLY_PYTHON.match, lines)))
    if ours > len(lines) / 8:
        return "python"
    if (others := sum(map(bool, map(_OTHER_LANGUAGE.search, lines)))) > max(ours, len(lines) / 8):
        return "other"
    if not ours and others + sum(map(bool, map(_SETTINGS_OR_SCRIPT.search, lines[1:]))) > len(lines) / 16:
        return "other"
    prose = sum(map(bool, map(NO_PYTHON.search, lines[len(lines) > 1 :])))
    return "prose" if prose + others > max(ours, (len(lines) - 1) / 2) else "python"


def logical_lines(skeleton: str, literals: list[str]) -> list[Line]:
    """The last is the cursor's, even if it is blank. A bracket that is never closed ends with its indentation."""
    rows = skeleton.split("\n")
    if len(rows) > 1 and NO_PYTHON.search(f"{rows[0]} "):
        literals = literals[literal_count(rows[0]) :]
        rows[0] = ""
    unseen = _unseen_brackets(rows)
    totals = list(itertools.accumulate(map(depth_change, rows), initial=unseen))
    lowest = list(itertools.accumulate(reversed(totals), min))[::-1]
    lines = []
    start = 0
    used = 0
    while start < len(rows):
        base = 0 if not start else totals[start]
        end = start + 1
        while end < len(rows) and (totals[end] > base or rows[end - 1].endswith("\\")):
            is_outside = rows[end].strip()[:1] not in ("", "#", *CLOSERS) and width_of(rows[end]) <= width_of(
                rows[start]
            )
            if totals[end] > base and (
                _STATEMENT.match(f"{rows[end]} " if end < len(rows) - 1 else rows[end])
                or (is_outside and lowest[end] > base and not (unseen and not start))
            ):
                break
            end += 1
        text = "\n".join(rows[start:end]).lstrip(" \t\f")
        indent = width_of(rows[start])
        if not start and unseen:
            text = "(" * unseen + text
            indent = min((width_of(row) for row in rows[1:end] if row.strip()), default=indent)
        if text or end == len(rows):
            lines.append(
                Line(
                    indent, text, literals[used : (used := used + literal_count(text))], unseen * (not start)
                )
            )
        start = end
    return lines


def _unseen_brackets(rows: list[str]) -> int:
    """Those that close before any sure statement, and one more if the text never leaves a list of items."""
    leading = [rows[0], *itertools.takewhile(lambda row: not _STATEMENT.match(f"{row} "), rows[1:])]
    totals = list(itertools.accumulate(map(depth_change, leading)))
    lowest = min(0, *totals)
    outer = [row.rstrip(" #") for row, total in zip(leading[:-1], totals, strict=False) if total == lowest]
    outer = list(filter(None, outer))
    return -lowest + (len(leading) == len(rows) and bool(outer) and outer[-1].endswith(","))


def width_of(row: str) -> int:
    return len(row[: len(row) - len(row.lstrip(" \t\f"))].rpartition("\f")[2].expandtabs())
