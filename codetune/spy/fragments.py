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
_LOOK_BACK = 200  # The characters before a string that are searched for what may open it.
_LINE_END = 300  # Only this many of a line's last characters tell its language.
# The shares of a text's lines above which they decide what it is.
_SHARE_OF_A_LANGUAGE = 1 / 8
_SHARE_OF_A_SCRIPT = 1 / 16
_TRIPLE_QUOTES = re.compile("\"\"\"|'''")
_COMMENT = re.compile(r"(?:^|  )#.*", re.MULTILINE)
_BEFORE_A_STRING = re.compile(r"(?:\A\n*|(?:[:=(\[,+\\]|\breturn)\s*)[rRbfu]{0,2}\Z")
# Such a string opens where one would close, or closes where one would open.
_CODE_BETWEEN_STRINGS = re.compile(
    r"""\A...(?:[,)]+[ \t]*\n|\.(?:format|strip|split\w*)\(| % )"""
    r"""|(?:(?: =|\w\(|\breturn) ?(?:\n +)?|\n *(?:def|class) \w.*:\n +)[rbf]?(?:\"\"\"|''')\Z"""
)


class Line(NamedTuple):
    """A logical line. `text` is a skeleton without its first indentation, and may have line breaks."""

    indent: int
    text: str
    literals: list[str]
    unseen: int = 0  # Its first characters are this many brackets that opened before the text did.


def lift_fragment(text: str) -> Lifted:
    """Lift the literals out of a fragment. If it starts inside a docstring, the rest of that is dropped."""
    lifted = _lift_whole_lines(text)
    quotes = _TRIPLE_QUOTES.search(text)
    if not quotes or "\n" not in text[quotes.end() :]:
        return lifted
    # The first triple quotes may close a docstring. The reading that leaves less prose outside strings wins.
    prose = len(NO_PYTHON.findall(lifted.skeleton.partition("\n")[2]))
    if _opens_with_prose(text, quotes):
        prose += 1
    if not prose:
        return lifted
    after_docstring = _lift_whole_lines(text[quotes.end() :].partition("\n")[2])
    return after_docstring if len(NO_PYTHON.findall(after_docstring.skeleton)) < prose else lifted


def is_doubtful(text: str, lifted: Lifted) -> bool:
    """Tell whether a fragment may start inside a string although it was read as code, or the other way round."""
    long_strings = [
        literal for literal in (*lifted.literals, lifted.unclosed) if _TRIPLE_QUOTES.match(literal)
    ]
    if any(map(_CODE_BETWEEN_STRINGS.search, long_strings)):
        return True
    quotes = _TRIPLE_QUOTES.search(text)
    # The first triple quotes were read as opening a string. They may close one instead if they end their line and
    # follow nothing like `=`, `(` or `return`.
    if quotes and long_strings and text.startswith(long_strings[0], quotes.start()):
        ends_its_line = re.match(r"[ \t]*\n", text[quotes.end() :])
        before = _COMMENT.sub("", text[: quotes.start()])
        if ends_its_line and not _BEFORE_A_STRING.search(before[-_LOOK_BACK:]):
            return True
    # Prose outside strings raises doubt too. A few such lines are only typing mistakes, and are left out.
    lines = [line for line in lifted.skeleton.split("\n")[1:-1] if line.strip(" \t#")]
    prose = sum(NO_PYTHON.search(line) is not None for line in lines)
    tolerated = max(len(lines) / 20, 1 if len(lines) >= 5 else 0)
    return prose > tolerated


def _opens_with_prose(text: str, quotes: re.Match[str]) -> bool:
    """Tell whether the first triple quotes directly follow a sentence, as none that open a string can."""
    return re.search(r"(?:\w{3}|\.)\Z", text[max(quotes.start() - 3, 0) : quotes.start()]) is not None


def _lift_whole_lines(text: str) -> Lifted:
    """Lift a text, and put `?` for a string that its line does not close, which marks the line as no Python."""
    skeleton = ""
    literals: list[str] = []
    for _ in range(_MOST_BROKEN_STRINGS):
        lifted = lift(text)
        skeleton += lifted.skeleton
        literals += lifted.literals
        line_break = lifted.break_in_string()
        if line_break is None:
            break
        skeleton += "?"
        text = lifted.unclosed[line_break:]
    return Lifted(skeleton, literals, lifted.unclosed)


def language_of(skeleton: str) -> str:
    """Return "python", "other" or "prose", by the share of lines that look like each. In doubt it is "python".

    The first line may be the end of a comment, so it does not count as a script's, or as prose unless it is alone.
    """
    first, *later = (line[-_LINE_END:] for line in skeleton.split("\n"))
    if later and later[0].strip() == "#":  # A comment follows, so the first line probably ends one.
        first = ""
    lines = [line for line in (first, *later) if line.strip(" \t#")]
    python = sum(1 for line in lines if _ONLY_PYTHON.match(line))
    if python > len(lines) * _SHARE_OF_A_LANGUAGE:
        return "python"
    others = sum(1 for line in lines if _OTHER_LANGUAGE.search(line))
    if others > max(python, len(lines) * _SHARE_OF_A_LANGUAGE):
        return "other"
    if not python:
        scripts = sum(1 for line in lines[1:] if _SETTINGS_OR_SCRIPT.search(line))
        if others + scripts > len(lines) * _SHARE_OF_A_SCRIPT:
            return "other"
    telling_lines = lines[1:] if len(lines) > 1 else lines
    prose = sum(1 for line in telling_lines if NO_PYTHON.search(line))
    return "prose" if prose + others > max(python, (len(lines) - 1) / 2) else "python"


def logical_lines(skeleton: str, literals: list[str]) -> list[Line]:
    """Join a fragment's rows into logical lines. The last is the cursor's, even if it is blank."""
    rows = skeleton.split("\n")
    if len(rows) > 1 and NO_PYTHON.search(f"{rows[0]} "):  # The first row may be the end of a comment.
        literals = literals[literal_count(rows[0]) :]
        rows[0] = ""
    unseen = _unseen_brackets(rows)  # They opened before the fragment, and are added to its first line.
    depths = list(itertools.accumulate(map(depth_change, rows), initial=unseen))  # Before each row.
    least_depth_from = list(itertools.accumulate(reversed(depths), min))[::-1]  # From each row to the end.

    def end_of_line(start: int) -> int:
        """Return the index of the row after the logical line that begins in row `start`.

        An open bracket ends at a row that can only be a statement. If it never closes, an outdented row ends it too.
        """
        base = depths[start] if start else 0
        is_inside_unseen = start == 0 and unseen > 0
        for end in range(start + 1, len(rows)):
            if depths[end] <= base:
                if rows[end - 1].endswith("\\"):
                    continue
                return end
            row = rows[end]
            if _STATEMENT.match(f"{row} " if end < len(rows) - 1 else row):
                return end
            starts_with_code = row.strip()[:1] not in ("", "#", *CLOSERS)
            is_outdented = starts_with_code and indent_width(row) <= indent_width(rows[start])
            never_closes = least_depth_from[end] > base
            if is_outdented and never_closes and not is_inside_unseen:
                return end
        return len(rows)

    lines = []
    start = 0
    used_literals = 0
    while start < len(rows):
        end = end_of_line(start)
        text = "\n".join(rows[start:end]).lstrip(" \t\f")
        indent = indent_width(rows[start])
        added_brackets = unseen if start == 0 else 0
        if added_brackets:
            text = "(" * added_brackets + text
            indent = min((indent_width(row) for row in rows[1:end] if row.strip()), default=indent)
        if text or end == len(rows):
            count = literal_count(text)
            lines.append(Line(indent, text, literals[used_literals : used_literals + count], added_brackets))
            used_literals += count
        start = end
    return lines


def _unseen_brackets(rows: list[str]) -> int:
    """Count the brackets that opened before the fragment did.

    Each unmatched closer counts, up to the first row that must be a statement. If there is no such row and the last
    finished row outside brackets ends in a comma, the whole fragment lies inside one more.
    """
    leading = [rows[0], *itertools.takewhile(lambda row: not _STATEMENT.match(f"{row} "), rows[1:])]
    depths = list(itertools.accumulate(map(depth_change, leading)))  # After each row.
    closed = -min(0, *depths)
    outer = [row.rstrip(" #") for row, depth in zip(leading[:-1], depths, strict=False) if depth == -closed]
    last_outer = next((row for row in reversed(outer) if row), "")
    is_all_items = len(leading) == len(rows) and last_outer.endswith(",")
    return closed + 1 if is_all_items else closed


def indent_width(row: str) -> int:
    """Return a row's indentation in columns, as Python counts it."""
    code = row.lstrip(" \t\f")
    margin = row[: len(row) - len(code)]
    return len(margin.rpartition("\f")[2].expandtabs())
