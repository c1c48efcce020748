"""Lifts strings and comments out of a text, and puts them back.

Python and SPy spell these alike and neither direction may touch them. What remains is the skeleton: the
text with `"` for each string (its prefix stays) and `#` for each comment. F-strings and t-strings are
followed through their fields as PEP 701 defines them, since no flat pattern finds the end of `f"{d["a"]}"`.
"""

import re
from dataclasses import dataclass

_START = re.compile(r"""["'#]""")
_LITERAL = re.compile(
    r"#[^\r\n]*+"
    r'|"""(?:[^"\\]++|\\.|"(?!""))*+"""'
    r"|'''(?:[^'\\]++|\\.|'(?!''))*+'''"
    r'|"(?!"")(?:[^"\\\r\n]++|\\\r\n|\\.)*+"'
    r"|'(?!'')(?:[^'\\\r\n]++|\\\r\n|\\.)*+'",
    re.DOTALL,
)
_SPLIT_AT_LITERALS = re.compile(f"({_LITERAL.pattern})", re.DOTALL)
_PREFIX_ENDS = frozenset("fFtTrR")
_SIMPLE_FIELDS = re.compile(r"(?:[^{}]++|\{[\w.!]++\})*+")
_FORMAT_PREFIX = re.compile(r"(?<![0-9A-Za-z_\x80-\U0010ffff])(?:[fFtT][rR]?|[rR][fFtT])\Z")
_IN_TEXT = re.compile(r"""\\N\{[-A-Za-z0-9 ]*\}|\\\r\n|\\[^{}]|[{}"'\r\n]""")
_IN_RAW_TEXT = re.compile(r"""\\\r\n|\\[^{}]|[{}"'\r\n]""")
_IN_FIELD = re.compile(r"""["'#:()\[\]{}]""")
_STAND_IN = re.compile(r'["#]')
_UNCLOSED = -1  # In the place of a string's end.
# What can be open inside an f-string. In f"{a[0]:>4}", `a` is in a field, `0` in a bracket and `>4` in a format spec.
_FIELD = "field"
_BRACKET = "bracket"
_FORMAT_SPEC = "format spec"


@dataclass(frozen=True)
class Lifted:
    skeleton: str
    literals: list[str]
    unclosed: str  # From the quote of a string that never closes to the end of the text; usually empty.

    @property
    def skeleton_with_open_string(self) -> str:
        return self.skeleton + '"' if self.unclosed else self.skeleton

    def break_in_string(self) -> int | None:
        """Return where a line ends inside the unclosed string, if that is one which may not span lines."""
        line_break = re.search(r"(?<!\\)\n", self.unclosed)
        if line_break and not self.unclosed.startswith(('"""', "'''")):
            return line_break.start()
        return None


def lift(text: str) -> Lifted:
    """Split a text into its skeleton and its literals.

    One quick pattern is right unless a string is unclosed or an f-string nests its quotes, and both can be detected.
    """
    parts = _SPLIT_AT_LITERALS.split(text)
    literals = parts[1::2]
    code = parts[:-1:2]
    for before, literal in zip(code, literals, strict=True):
        if before[-1:] in _PREFIX_ENDS and "{" in literal and not _has_true_end(before[-3:], literal):
            return _lift_one_by_one(text)
    # For now a null stands for each string, so that a quote left in the skeleton shows an unclosed one.
    parts[1::2] = ["#" if literal[0] == "#" else "\0" for literal in literals]
    skeleton = "".join(parts)
    if '"' in skeleton or "'" in skeleton or "\0" in text:
        return _lift_one_by_one(text)
    return Lifted(skeleton.replace("\0", '"'), literals, "")


def _has_true_end(before: str, literal: str) -> bool:
    """Tell whether the quick pattern found the true end of a literal. `before` may end with an f-string's prefix."""
    text = before + literal
    prefix = _format_prefix(text, len(before))
    return (
        not prefix
        or bool(_SIMPLE_FIELDS.fullmatch(literal))
        or _formatted_end(text, len(before), prefix) == len(text)
    )


def _lift_one_by_one(text: str) -> Lifted:
    """Lift a text the slow way, which follows f-strings through their fields and stops at an unclosed string."""
    skeleton: list[str] = []
    literals: list[str] = []
    position = 0
    while found := _START.search(text, position):
        start = found.start()
        skeleton.append(text[position:start])
        if text[start - 1] in "fFtTrR" and (prefix := _format_prefix(text, start)):
            position = _formatted_end(text, start, prefix)
        else:
            position = _flat_end(text, start)
        if position == _UNCLOSED:
            return Lifted("".join(skeleton), literals, text[start:])
        skeleton.append("#" if text[start] == "#" else '"')
        literals.append(text[start:position])
    skeleton.append(text[position:])
    return Lifted("".join(skeleton), literals, "")


def restore(skeleton: str, literals: list[str]) -> str:
    """Put the literals back into a skeleton."""
    code = _STAND_IN.split(skeleton)
    parts = [""] * (2 * len(code) - 1)
    parts[::2] = code
    parts[1::2] = literals[: len(code) - 1]
    return "".join(parts)


def literal_count(skeleton: str) -> int:
    return skeleton.count('"') + skeleton.count("#")


def _flat_end(text: str, start: int) -> int:
    found = _LITERAL.match(text, start)
    return found.end() if found else _UNCLOSED


def _format_prefix(text: str, start: int) -> str:
    found = _FORMAT_PREFIX.search(text, max(start - 2, 0), start)
    return found[0] if found and text[start] != "#" else ""


def _formatted_end(text: str, start: int, prefix: str) -> int:
    """Return where the f-string or t-string at `start` ends, or _UNCLOSED."""
    # The constructs that are open: _FIELD, _FORMAT_SPEC, _BRACKET, or a string's opening quote.
    # Each comes with the pattern that scans the text of the innermost string.
    stack: list[tuple[str, re.Pattern[str]]] = []

    def open_string(start: int, prefix: str) -> int:
        quote = text[start] * (3 if text.startswith(text[start] * 3, start) else 1)
        stack.append((quote, _IN_RAW_TEXT if "r" in prefix.lower() else _IN_TEXT))
        return start + len(quote)

    position = open_string(start, prefix)
    while stack:
        inside, pattern = stack[-1]
        in_code = inside in (_FIELD, _BRACKET)
        scanner = _IN_FIELD if in_code else pattern
        if position == _UNCLOSED or not (found := scanner.search(text, position)):
            return _UNCLOSED
        mark = found[0]
        start = found.start()
        position = found.end()
        if in_code:
            if mark in "\"'#":
                prefix = _format_prefix(text, start)
                position = open_string(start, prefix) if prefix else _flat_end(text, start)
            elif mark in "([{":
                stack.append((_BRACKET, pattern))
            elif mark != ":":  # It closes a bracket or the field.
                stack.pop()
            elif inside == _FIELD:
                stack[-1] = (_FORMAT_SPEC, pattern)
        elif mark == "{":
            if inside != _FORMAT_SPEC and text.startswith("{", position):  # Doubled, a brace is only text.
                position += 1
            else:
                stack.append((_FIELD, pattern))
        elif inside == _FORMAT_SPEC:
            if mark == "}":
                stack.pop()
        elif text.startswith(inside, start):  # The string's closing quote.
            stack.pop()
            position = start + len(inside)
        elif mark in "\r\n" and len(inside) == 1:  # Only triple quotes may span lines.
            return _UNCLOSED
    return position
