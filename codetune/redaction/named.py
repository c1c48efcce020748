"""Finds a secret that has no shape of its own by the name that it is given: `db_password = "…"`, `"apiKey": "…"`.

Each such name is looked up, and the text after it is read as one of the ways in which a value follows a name. A
formatter may break the line between any two of their parts.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import ahocorasick_rs

from codetune.redaction.likeness import Position, looks_real
from codetune.redaction.shapes import REDACTED

_KINDS_OF_KEY = (
    "api access secret private auth signing encryption license app client master account subscription"
)
_KEYS = [f"{kind}{joint}key" for kind in _KINDS_OF_KEY.split() for joint in ("", "_", "-", ".")]
_NAMES = ahocorasick_rs.BytesAhoCorasick(
    [
        name.encode()
        for name in ("password", "passwd", "passphrase", "pass", "pwd", "secret", "token", *_KEYS)
    ],
    matchkind=ahocorasick_rs.MatchKind.LeftmostLongest,
    implementation=ahocorasick_rs.Implementation.DFA,
)
_PASS_AS_A_NAME = re.compile(
    r"(?<=[_.-])(?:pass|PASS)|(?<=[a-z])Pass"
)  # Alone, it is a statement or a verdict.
_SUFFIX = re.compile(
    r"(?:[_-][A-Za-z0-9]{1,12}|[A-Z][a-z]{1,11}){0,2}\d{0,2}(?![A-Za-z0-9])"
)  # DB_PASSWORD_PROD

_SPACE = r"(?:\s|\\\r?\n){0,120}+"
_OPENING = rf"{_SPACE}(?:\({_SPACE})?"
_END_OF_NAME = r"""\\?["'`]?\]?"""
_TYPE = r"(?:\??: ?[\w&'\[\]|?. ]{1,32}| string|\[\d*\]| \{ get; (?:\w+ ?){1,2}; \})?"
_ASSIGNED = rf"{_END_OF_NAME}{_TYPE}{_SPACE}(?::=|=>|\|\|=|\?\?=|=(?!=)|:)"
_WRAPPER = r"(?:new )?(?:String(?:::from|\.from)?|\[\]byte|Secret\w*(?:::new)?|Some|Buffer\.from|bytes|str)\("
_FALLBACK = (
    r"(?:\bor\b|\|\||\?\?|\?:|\.(?:orElse|unwrap_or|getOrElse|default)\("
    r"|\.unwrap_or_else\(\s*\|_?\|(?: \{)?|\)\s*(?:\{|do\b))"
)
_QUOTED = (
    r"""(?:[bruBRU]{0,2}|@|r#)(?:(?:\"\"\"|''')\s{0,40}(?P<long>[^\s"'\\]{1,2000})\s{0,40}(?:\"\"\"|''')"""
    r"""|\\?(?P<quote>["'`])(?P<short>[^\s"'`\\]{1,2000})\\?(?P=quote))"""
)
_BARE = r"(?P<short>[^\s\"'`\\<>{}()\[\],;$]{4,2000})"
_IN_AN_ELEMENT = r"\s{0,120}(?:<!\[CDATA\[)?(?P<short>[^\s<>\]]{1,2000})(?:\]\]>)?\s{0,120}</"
# What stands between a name and its fallback: the rest of a lookup by that name, or the lookup that is assigned to it.
_ASSIGNED_LOOKUP = rf"{_ASSIGNED}{_OPENING}(?:[^\s;,]|(?<=\()\s+|\s+(?=[.)])){{1,160}}?"
_LOOKUP = rf"""(?:{_ASSIGNED_LOOKUP}|["'`]?,?(?:{_SPACE}[\])]){{0,3}}(?:\.\w+(?:\(\))?)?)"""
_DEFAULT = rf"(?:{_ASSIGNED}{_SPACE}[\w.]+\()?[^;()]{{0,200}}?\b(?:default(?:Value|_value)?|fallback) ?[=:]"


class _Way(NamedTuple):
    pattern: re.Pattern[str]
    position: Position


_WAYS = [
    _Way(re.compile(pattern), position)
    for pattern, position in [
        (rf"{_ASSIGNED}{_OPENING}(?:{_WRAPPER}{_SPACE})?{_QUOTED}", Position.ASSIGNED),
        # A shell script, YAML or a connection string.
        (rf"{_END_OF_NAME}[ \t]*[=:][ \t]*{_BARE}(?=;|[ \t]+[#\\-]|[\"']?[ \t]*(?:\r?\n|\Z))", Position.BARE),
        (rf": *[>|][+-]?\r?\n +{_BARE}(?=\r?\n|\Z)", Position.BARE),
        (
            r":[-=]?(?P<short>[^\s{}$\"']{1,2000})\}",
            Position.FALLBACK,
        ),  # ${DB_PASSWORD:-…}, in a shell or in Spring.
        (
            rf"""(?:["']?(?: [^<>]{{0,80}})?>|</\w+>\s*<(?:\w*[Vv]alue|string)>){_IN_AN_ELEMENT}""",
            Position.ELEMENT,
        ),
        (rf"""["']\s+(?:type="\w+"\s+)?[vV]alue={_QUOTED}""", Position.ASSIGNED),
        (rf"""["']?,?\s+["']?value["']?:{_SPACE}{_QUOTED}""", Position.ASSIGNED),  # Kubernetes' variables.
        (rf"""["']?\s+value: *{_BARE}(?=\r?\n|\Z)""", Position.BARE),
        (rf"""["'],{_SPACE}{_QUOTED}""", Position.PASSED),  # As the default of `getenv`.
        (
            rf"""(?:\(|[ \t](?:[ \t]|\\\r?\n)*){_SPACE}{_QUOTED}""",
            Position.PASSED,
        ),  # To a setter, or in a #define.
        (rf"(?=[\"']|{_ASSIGNED}){_DEFAULT}{_OPENING}{_QUOTED}", Position.FALLBACK),
        (rf"{_LOOKUP}{_SPACE}{_FALLBACK}{_OPENING}{_QUOTED}", Position.FALLBACK),
    ]
]
_CONTINUED = re.compile(
    rf"{_SPACE}(?:[+.]{_SPACE})?{_QUOTED}(?!\s*:)"
)  # A long literal may be cut into several.


def redact_named(text: str, is_settings: bool = False) -> str:
    """Replace the secrets that are known by their names. In a file of settings, a bare word is a value too."""
    parts = []
    done = 0
    for start, end in named_secrets(text, is_settings):
        parts += [text[done:start], REDACTED]
        done = end
    return "".join([*parts, text[done:]]) if parts else text


def named_secrets(text: str, is_settings: bool = False) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each, in order."""
    done = 0
    # Each character stays one byte, so that the places are those in the text.
    for _, start, end in _NAMES.find_matches_as_indexes(text.encode("ascii", "replace").lower()):
        is_pass = end - start == len("pass")
        if start < done or (is_pass and not _PASS_AS_A_NAME.match(text, start)):
            continue
        suffix = _SUFFIX.match(text, end)
        if suffix:
            for span in _secret_after(text, start, suffix, is_settings):
                yield span
                done = span[1]


def _secret_after(text: str, start: int, suffix: re.Match[str], is_settings: bool) -> list[tuple[int, int]]:
    """Return the spans of the secret that follows a name, if one does."""
    name = text[start : suffix.start()]
    before = text[max(start - 60, 0) : start]
    for way in _WAYS:
        found = way.pattern.match(text, suffix.end())
        if not found:
            continue
        spans = [found.span(_value_group(found))]
        while "quote" in way.pattern.groupindex and (found := _CONTINUED.match(text, found.end())):
            spans.append(found.span(_value_group(found)))
        value = "".join(text[first:last] for first, last in spans)
        position = Position.SETTING if way.position is Position.BARE and is_settings else way.position
        if looks_real(value, before, name, suffix[0], position):
            return spans
    return []


def _value_group(found: re.Match[str]) -> str:
    return "short" if found["short"] else "long"
