"""Finds credentials in a text by their shape or name. Only a secret's own characters are replaced, so code parses."""

import re

REDACTED = "REDACTED"

# The group of each is the secret. They must also be valid for RE2, which has no look-around.
_TOKENS = [
    r"((?:AKIA|ASIA)[A-Z0-9]{16})\b",  # AWS
    r"(?i:secret_?access_?key|aws_?secret(?:_?key)?)(?:: str)?\W{1,8}([A-Za-z0-9/+]{40})(?:[^\w/+]|$)",
    r"(?:AccountKey|SharedAccessKey)=([A-Za-z0-9/+]{40,}=*)",  # Azure
    r"[?&]sig=([A-Za-z0-9%]{43,})",
    r"(AIza[\w-]{35}|GOCSPX-[\w-]{28}|ya29\.[\w-]{40,})",  # Google
    r"(gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{50,}|glpat-[\w-]{20,})",  # GitHub, GitLab
    r"((?:xox[abeprs]|xapp)-[0-9]+-[A-Za-z0-9-]{10,})",  # Slack
    r"hooks\.slack\.com/services/T\w+/B\w+/(\w{20,})",
    r"discord(?:app)?\.com/api/webhooks/\d+/([\w-]{40,})",
    r"([sr]k_(?:live|test)_[A-Za-z0-9]{20,})",  # Stripe
    r"(?:\b|\\[nrt])(sk-(?:proj|ant|svcacct|admin|or)-[\w-]{32,}|sk-[A-Za-z0-9]{32,})",  # OpenAI, Anthropic
    r"(gsk_[A-Za-z0-9]{48,}|dop_v1_[0-9a-f]{64})",  # Groq, DigitalOcean
    r"://([0-9a-f]{40})@",
    r"(?:\b|\\[nrt])(hf_[A-Za-z0-9]{34,}|npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{50,})\b",
    r"(SG\.[\w-]{22}\.[\w-]{43})",  # SendGrid
    r"[0-9]:(AA[\w-]{33})\b",  # Telegram
    r"(?:\b|\\[nrt])(eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{20,})",  # A signed JSON Web Token
    r"""://[^\s:/'"]*:([^\s/'"{}<>\\]+)@[\w\[{$%]""",  # A password in a URL
]
_FOR_RE2 = "|".join(_TOKENS)
# Python would search from each -eyJ of a long word to its end, so only the last may open a token.
_TOKEN = re.compile(_FOR_RE2.replace(r"(eyJ[\w-]", r"(eyJ(?:(?!-eyJ)[\w-])"), re.ASCII)
_STAND_IN = re.compile(
    rf"(?i)pass(?:word|wd)?|pwd?|secret|token|\*+|x+|\.+|%(?:\(\w+\))?s|\$[A-Z_]+|\d+[?#].*|{REDACTED}"
)

# A secret without a shape of its own is known by the name that it is given: `db_password = "…"`, `"apiKey": "…"`.
_SECRET_NAME = (
    r"(?i:pass(?:word|wd|phrase)|[_.-]pass|pwd|secret|token"
    r"|(?:api|access|secret|private|auth|signing|encryption|license)[_-]?key)|[a-z]Pass"
)
_SUFFIX = r"(?:[_-][A-Za-z0-9]{1,12}){0,2}"  # As in DB_PASSWORD_PROD.
_TYPE = r"(?:\??: ?[\w&'\[\]| ]{1,24}| string)?"
_ASSIGNED = rf"""\\?["']?\]?{_TYPE}[ \t]{{0,40}}(?::=|=>|=|:)[ \t]{{0,40}}"""
_PASSED = r"""["'], ?| {1,40}"""  # As a default of `getenv`, or in a #define.
_QUOTED = r"""[bru]?\\?["'`]([^\s"'`\\]{6,200})\\?["'`]"""
# As in a shell script, in YAML or in a connection string.
_BARE = r"([A-Za-z0-9][\w+/=@!#-]{7,199})(?:;|[ \t]{1,40}#|[ \t]*(?:\r?\n|$))"
_NAMED_FOR_RE2 = f"({_SECRET_NAME})({_SUFFIX})(?:{_ASSIGNED}(?:{_QUOTED}|{_BARE})|(?:{_PASSED}){_QUOTED})"
_NAMED = re.compile(_NAMED_FOR_RE2, re.ASCII)
_PLACEHOLDER = re.compile(
    r"(?<![a-z])(?i:your|example|dummy|fake|sample|placeholder|change.?me|test|invalid|redacted)|(?i:xxx)"
    r"|\{[\w.: ]*\}|<[\w-]*>|^\$\w+$|^\$[{(]|^%\w+%$|%\(\w+\)s|^%s"  # Filled in later.
    r"|://|^[./~^]|\.[a-z]{2,5}$|\|\w+:|^[A-Za-z_.]+\(.*\)$"  # A place, a rule or a call.
)
_WORDS = re.compile(r"(?:(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+(?![a-z]))[0-9]*+[_.:/-]?)++")
# A key is random, so its letters and digits take turns, where a name has at most a number or two.
_TURN = re.compile(r"[0-9][A-Za-z]|[A-Za-z][0-9]|[a-z][A-Z](?![a-z]{2})")

# AWS's secret has no mark of its own, but it comes with an id that has.
_AWS_ID = re.compile(_TOKENS[0])
_AWS_SECRET = re.compile(
    r"""(?<=["'])(?=[^"']{0,39}[A-Z])(?=[^"']{0,39}[0-9/+])[A-Za-z0-9/+]{40}(?=\\?["'])"""
)

_KEY_OPENS = r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_BASE64 = r"(?:[A-Za-z0-9+/]|\\/)"  # JSON may escape a slash.
_KEY = re.compile(rf"({_KEY_OPENS})(?=.{{0,400}}?{_BASE64}{{40}})((?:(?!-----[BE]).){{0,16000}})", re.DOTALL)
# A line of a key, however the lines are quoted and joined. Only its last may be short.
_KEY_LINE = re.compile(
    rf"""(?<!\\){_BASE64}{{40,}}+=*|(?<!\\)(?![bru]["'])[A-Za-z0-9/]{_BASE64}*+=*(?=(?:\\[nr]|[\s"',+#\\]|[bru]["'])*+\0)"""
)

# Without upper limits such as that of {6,200}, the pattern matches more, but RE2 compiles it ten times as fast.
_NAMED_OF_ANY_LENGTH = re.sub(r"\{(\d+),\d+\}", r"{\1,}", _NAMED_FOR_RE2)
# For RE2. A text that this does not match has no secret.
MAY_HOLD_SECRET = f"{_FOR_RE2}|{_KEY_OPENS}|{_NAMED_OF_ANY_LENGTH}"
# One that this does not match has at most named ones.
MAY_HOLD_SHAPED_SECRET = f"{_FOR_RE2}|{_KEY_OPENS}"


def redact(text: str) -> str:
    """Return a text with each secret in it replaced."""
    text = _AWS_SECRET.sub(REDACTED, text) if _AWS_ID.search(text) else text
    text = _TOKEN.sub(_without_token, _KEY.sub(_without_key, text))
    return redact_named(text)


def redact_named(text: str) -> str:
    """Replace only the secrets that are known by their names. The pattern is slow, so few lines are given to it."""
    lines = text.split("\n")
    for number, line in enumerate(text.lower().split("\n")):
        if "pass" in line or "pwd" in line or "secret" in line or "token" in line or "key" in line:
            lines[number] = _NAMED.sub(_without_named_secret, f"{lines[number]}\n").removesuffix("\n")
    return "\n".join(lines)


def secrets_in(text: str) -> set[str]:
    """Return the secrets that are known by what stands around them, so that they can be found alone too."""
    secrets = {found[found.lastindex or 0] for found in _TOKEN.finditer(text)}
    if _AWS_ID.search(text):
        secrets.update(_AWS_SECRET.findall(text))
    named = {found[found.lastindex or 0] for found in _NAMED.finditer(text) if _looks_real(found)}
    return {secret for secret in secrets if len(secret) > 30} | named


def _without_token(found: re.Match[str]) -> str:
    start, end = (place - found.start() for place in found.span(found.lastindex or 0))
    return (
        found[0] if _STAND_IN.fullmatch(found[0][start:end]) else found[0][:start] + REDACTED + found[0][end:]
    )


def _without_named_secret(found: re.Match[str]) -> str:
    return _without_token(found) if _looks_real(found) else found[0]


def _looks_real(found: re.Match[str]) -> bool:
    """Tell a secret from what else stands under such a name: a placeholder, a label, or another setting's name."""
    name, suffix, quoted, bare, passed = found.groups()
    value = quoted or bare or passed
    if _PLACEHOLDER.search(value) or not value.isascii() or not re.search("[A-Za-z]", value):
        return False
    is_words = _WORDS.fullmatch(value) is not None
    if bare and is_words:  # It may be a variable.
        return False
    turns = len(_TURN.findall(value))
    is_password = re.search("(?i)pass|pwd", name) is not None
    if is_password and not (suffix or passed):
        has_sign = re.search("[!@#$%^&*]", value) is not None
        if bare:
            return has_sign or turns >= 2
        is_phrase = len(re.findall("[a-z]+", value.lower())) >= 3 and not re.search(
            r"(?i)pass|pwd|secret|\.", value
        )
        return has_sign or is_phrase or turns >= 1
    shortest = 16 if name.lower() == "token" else 10
    return len(value) >= shortest and turns >= 3 and not is_words


def _without_key(found: re.Match[str]) -> str:
    """Redact the lines of a private key, and keep the quotes and joins between them."""
    end = "\0" if found.string.startswith("-----END", found.end()) else ""
    return found[1] + _KEY_LINE.sub(REDACTED, found[2] + end).removesuffix(end)
