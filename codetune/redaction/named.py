"""Finds a secret that has no shape of its own by the name that it is given: `db_password = "…"`, `"apiKey": "…"`.

Each such name is looked up, and the text after it is read as one of the ways in which a value follows a name. A
formatter may break the line between any two of their parts.
"""

import re
from collections.abc import Iterator

import ahocorasick_rs

from codetune.redaction.likeness import Position, looks_real
from codetune.redaction.shapes import REDACTED

_KINDS_OF_KEY = (
    "api access secret private auth signing encryption license app client master account subscription "
    "stripe openai anthropic sendgrid mailgun maps"
)
_KEYS = [f"{kind}{joint}key" for kind in _KINDS_OF_KEY.split() for joint in ("", "_", "-", ".")]
_NAMES = ahocorasick_rs.BytesAhoCorasick(
    [
        name.encode()
        for name in ("password", "passwd", "passphrase", "pass", "pwd", "secret", "token", "bearer", *_KEYS)
    ],
    matchkind=ahocorasick_rs.MatchKind.LeftmostLongest,
    implementation=ahocorasick_rs.Implementation.DFA,
)
# Alone, `pass` is a statement or a verdict, unless it is an object's key.
_PASS_AS_A_NAME = re.compile(r"""(?<=[_.-])(?:pass|PASS)|(?<=[a-z])Pass|(?<=[\s{,])pass(?=: ["'])""")
_LOOK_BACK = 60  # The characters before a name that are judged with it.
# As in DB_PASSWORD_PROD.
_SUFFIX = re.compile(r"(?:[_-][A-Za-z0-9]{1,12}|[A-Z][a-z]{1,11}){0,2}\d{0,2}(?![A-Za-z0-9])")

_SPACE = r"(?:\s|\\\r?\n){0,120}+"
_OPENING = rf"{_SPACE}(?:\({_SPACE}(?:(?:#|//)[^\n]{{0,120}}+{_SPACE})?)?"
_END_OF_NAME = r"""\\?["'`]?\]?"""
_TYPE = r"(?:\??: ?[\w&'\[\]|?. ]{1,32}|: \w+\[[^=\n]{1,80}\]| string|\[\d*\]| \{ get; (?:\w+ ?){1,2}; \})?"
_ASSIGNED = rf"{_END_OF_NAME}{_TYPE}{_SPACE}(?::=|=>|\|\|=|\?\?=|=(?!=)|:)"
_WRAPPER = (
    r"(?:new )?(?:String(?:::from|\.from)?|\[\]byte|Secret\w*(?:::new)?|Some|Field|Buffer\.from|bytes|str)\("
)
_FALLBACK = (
    r"(?:\bor\b|\belse\b|(?<= )\?(?= )|\|\||\?\?|\?:|\.(?:orElse|unwrap_or|getOrElse|default)\("
    r"|\.unwrap_or_else\(\s*\|_?\|(?: \{)?|\)\s*(?:\{|do\b))"
)
_QUOTED = (
    r"""(?:[bruBRU]{0,2}|@|r#)(?:(?:\"\"\"|''')\s{0,40}(?P<long>[^\s"'\\]{1,2000})\s{0,40}(?:\"\"\"|''')"""
    r"""|\\?(?P<quote>["'`])(?P<short>[^\s"'`\\]{1,2000})\\?(?P=quote))"""
)
_BARE = r"(?P<short>[^\s\"'`\\<>{}()\[\],;$]{4,400}+)"
_IN_AN_ELEMENT = r"\s{0,120}(?:<!\[CDATA\[)?(?P<short>[^\s<>\]]{1,2000})(?:\]\]>)?\s{0,120}</"
# What stands between a name and its fallback: the rest of a lookup by that name, or the lookup that is assigned to it.
_SPACE_IN_A_LOOKUP = r"(?<=\()\s++|(?<!\()\s++(?=[.)])|(?<=[^\s(])\s++(?:or|if|\|\||\?\?)\s++(?=\w)"
_ASSIGNED_LOOKUP = rf"{_ASSIGNED}{_OPENING}(?>{_SPACE_IN_A_LOOKUP}|[^\s;,]){{1,160}}?"
_LOOKUP = rf"""(?:{_ASSIGNED_LOOKUP}|["'`]?,?(?:{_SPACE}[\])]){{0,3}}(?:\.\w+(?:\(\))?)?)"""
_ARGUMENTS = r"""(?>"[^"\n]{0,200}"(?=,)|[^;()]){0,200}?"""
_DEFAULT = rf"(?:{_ASSIGNED}{_SPACE}[\w.]+\()?{_ARGUMENTS}\b(?:default(?:Value|_value)?|fallback) ?[=:]"


_END_OF_A_BARE_VALUE = r"""(?=;|[ \t]+[#\\-]|["']?[ \t]*(?:\r?\n|\Z))"""
_REST_OF_A_TAG = r"""(?:["']?(?: [^<>]{0,80})?>|</\w+>\s*<(?:\w*[Vv]alue|string)>)"""
_PARAMETER = r"""(?P<short>[^\s"'`\\<>{}()\[\],;$&]{4,400}+)(?=[ ;&"'])"""

# The ways in which a value follows its name, each under an example.
_WAYS = [
    (re.compile(pattern), position)
    for pattern, position in [
        # password = "…"
        (rf"{_ASSIGNED}{_OPENING}(?:{_WRAPPER}{_SPACE})?{_QUOTED}", Position.ASSIGNED),
        # password: …
        (rf"{_END_OF_NAME}[ \t]*+[=:][ \t]*+{_BARE}{_END_OF_A_BARE_VALUE}", Position.BARE),
        # password: >-
        (rf": *[>|][+-]?\r?\n +{_BARE}(?=\r?\n|\Z)", Position.BARE),
        # "host=db password=… port=5432"
        (rf"={_PARAMETER}", Position.BARE),
        # "Bearer …"
        (rf"(?<=Bearer) {_PARAMETER}", Position.ASSIGNED),
        # ${DB_PASSWORD:-…}
        (r":[-=]?(?P<short>[^\s{}$\"']{1,400}+)\}", Position.FALLBACK),
        # <password>…</password>
        (rf"{_REST_OF_A_TAG}{_IN_AN_ELEMENT}", Position.ELEMENT),
        # <add key="password" value="…" />
        (rf"""["']\s+(?:type="\w+"\s+)?[vV]alue={_QUOTED}""", Position.ASSIGNED),
        # {name: PASSWORD, value: "…"}
        (rf"""["']?,?\s+["']?value["']?:{_SPACE}{_QUOTED}""", Position.ASSIGNED),
        (rf"""["']?\s+value: *{_BARE}(?=\r?\n|\Z)""", Position.BARE),
        # getenv("PASSWORD", "…")
        (rf"""["'](?:\)(?=, ["']))?,{_SPACE}{_QUOTED}""", Position.PASSED),
        # setPassword("…") and #define PASSWORD "…"
        (rf"""(?:\(|[ \t]){_SPACE}{_QUOTED}""", Position.PASSED),
        # add_argument("--password", default="…")
        (rf"(?=[\"']|{_ASSIGNED}){_DEFAULT}{_OPENING}{_QUOTED}", Position.FALLBACK),
        # password = env.PASSWORD || "…"
        (rf"{_LOOKUP}{_SPACE}{_FALLBACK}{_OPENING}{_QUOTED}", Position.FALLBACK),
    ]
]
_OF_A_SHELL = re.compile(r"(?:(?:^|\n)(?:export |ENV |\s*- )?[A-Z_]*|-e [A-Z_]*|--)$")
_OF_A_CONNECTION = re.compile(r"(?:\w=[^\s=;&,()]+(?:; ?|&| )|[\w/]\?)\w*$")
# A long literal may be cut into several, with a sign between them or on indented lines.
_CONTINUED = re.compile(rf"""(?<=["'`])(?!\r?\n["']){_SPACE}(?:[+.]{_SPACE})?{_QUOTED}(?!\s*:)""")


def redact_named(text: str, is_settings: bool = False) -> str:
    """Replace the secrets that are known by their names. In a file of settings, a bare word is a value too."""
    parts = []
    done = 0
    for start, end in named_secrets(text, is_settings):
        parts += [text[done:start], REDACTED]
        done = end
    return "".join([*parts, text[done:]]) if parts else text


def named_secrets(text: str, is_settings: bool = False) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each secret that is known by its name, in order."""
    done = 0  # The end of the last secret. A name inside a secret is passed over.
    # A character outside ASCII becomes one `?`, so offsets in the bytes are offsets in the text.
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
    """Return the spans of the secret after the name at `start`: none, one, or several if its literal is cut up."""
    name = text[start : suffix.start()]  # Such as `PASSWORD`, and `suffix` is then `_PROD` or empty.
    before = text[max(start - _LOOK_BACK, 0) : start]
    for pattern, position in _WAYS:
        found = pattern.match(text, suffix.end())
        if not found:
            continue
        spans = [found.span(_value_group(found))]
        while found := _CONTINUED.match(text, found.end()):
            spans.append(found.span(_value_group(found)))
        value = "".join(text[first:last] for first, last in spans)
        if position is Position.BARE and (is_settings or _is_a_setting(before, name, text[suffix.end()])):
            position = Position.SETTING
        if looks_real(value, before, name, suffix[0], position):
            return spans
    return []


def _is_a_setting(before: str, name: str, after: str) -> bool:
    """Tell whether a name, with the text around it, is a shell's variable or part of a connection string."""
    if after not in "=:":
        return False
    is_a_variable = name.isupper() and _OF_A_SHELL.search(before) is not None
    return is_a_variable or (after == "=" and _OF_A_CONNECTION.search(before) is not None)


def _value_group(found: re.Match[str]) -> str:
    return "short" if found["short"] else "long"
