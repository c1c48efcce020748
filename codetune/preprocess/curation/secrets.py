"""Finds credentials by their shape or name. Only the secret's own characters are replaced, so the code still parses."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from codetune.encode.chat.messages import Conversation
from codetune.sources.document import Document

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
    r"(?i:pass(?:word|wd|phrase)|[_.-]p(?:ass|wd)|secret|token"
    r"|(?:api|access|secret|private|auth|signing|encryption|license)[_-]?key)"
)
_ASSIGNED = r"""\\?["']?\]?(?:\??: ?\w{1,12})?[ \t]{0,40}(?::=|=>|=|:)[ \t]{0,40}"""
_QUOTED = r"""[bru]?\\?["'`]([^\s"'`\\]{6,200})\\?["'`]"""
_BARE = r"([A-Za-z0-9][\w+/=@!#-]{9,199})[ \t]*(?:\r?\n|$)"  # As in a shell script, or in YAML.
_NAMED_FOR_RE2 = f"({_SECRET_NAME}){_ASSIGNED}(?:{_QUOTED}|{_BARE})"
_NAMED = re.compile(_NAMED_FOR_RE2, re.ASCII)
_PLACEHOLDER = re.compile(
    r"(?i)your|example|dummy|fake|sample|placeholder|change.?me|test|invalid|xxx|redacted"
    r"|\{.*\}|<.*>|^[$%]|%[s(]|://|^[./~^]|\.[a-z]{2,5}$"
)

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


def handle(documents: list[Document], mode: str) -> list[Document]:
    """Redacts or drops those with a secret, and returns the ones that stay."""
    for document in _suspects(documents, [document.text for document in documents]):
        document.change(_redacted(document), "secret_redacted")
        if mode == "drop" and "secret_redacted" in document.changes:
            document.dropped = "secret"
    return [document for document in documents if not document.dropped]


def redact_origins(documents: list[Document]) -> None:
    """A repository may be named by a URL with a token in it, and the ledger keeps that name."""
    for document in _suspects(documents, [f"{d.repo} {d.path} {d.location}" for d in documents]):
        document.repo = document.repo and redact(document.repo)
        document.path = document.path and redact(document.path)
        document.location = redact(document.location)


def redact(text: str) -> str:
    text = _AWS_SECRET.sub(REDACTED, text) if _AWS_ID.search(text) else text
    text = _TOKEN.sub(_without_token, _KEY.sub(_without_key, text))
    return _NAMED.sub(_without_named_secret, text)


def _redacted(document: Document) -> str | Conversation:
    """In a tool call, the name that gives a secret away is another string than the secret."""
    if document.conversation is None:
        return redact(document.text)
    secrets = {found[found.lastindex or 0] for found in _TOKEN.finditer(document.text)}
    secrets.update(_AWS_SECRET.findall(document.text) if _AWS_ID.search(document.text) else ())
    secrets = {secret for secret in secrets if len(secret) > 30}
    secrets.update(
        found[found.lastindex or 0] for found in _NAMED.finditer(document.text) if _looks_real(found)
    )
    return document.conversation.edited(lambda text: REDACTED if text in secrets else redact(text))


def _suspects(documents: list[Document], texts: list[str]) -> list[Document]:
    """One pass of RE2 over all of them spares nearly every document Python's slower `re`."""
    found = pc.match_substring_regex(
        pa.array(texts, pa.large_string()), f"{_FOR_RE2}|{_KEY_OPENS}|{_NAMED_FOR_RE2}"
    )
    return [documents[index] for index in pc.indices_nonzero(found).to_pylist()]


def _without_token(found: re.Match[str]) -> str:
    start, end = (place - found.start() for place in found.span(found.lastindex or 0))
    return (
        found[0] if _STAND_IN.fullmatch(found[0][start:end]) else found[0][:start] + REDACTED + found[0][end:]
    )


def _without_named_secret(found: re.Match[str]) -> str:
    return _without_token(found) if _looks_real(found) else found[0]


def _looks_real(found: re.Match[str]) -> bool:
    """Tell a secret from what else stands under such a name: a placeholder, a label, or another setting's name."""
    name, quoted, bare = found.groups()
    value = quoted or bare
    if _PLACEHOLDER.search(value) or not value.isascii():
        return False
    digits = sum(map(str.isdigit, value))
    letters = sum(map(str.isalpha, value))
    is_password = name.lower().lstrip("_.-").startswith("p")
    if is_password and quoted:
        words = re.findall("[a-z]+", value.lower())
        is_phrase = len(words) >= 3 and not re.search(r"(?i)pass|pwd|secret|\.", value)
        has_sign = bool(re.search("[!@#$%^&*]", value))
        return bool(letters) and (bool(digits) or has_sign or is_phrase)
    # A key is random, so its letters and digits take turns, where a name has at most a number or two.
    turns = len(re.findall(r"[0-9][A-Za-z]|[A-Za-z][0-9]|[a-z][A-Z](?=[A-Z]|[a-z][A-Z])", value))
    shortest = 16 if name.lower() == "token" else 10
    return len(value) >= shortest and turns >= 3


def _without_key(found: re.Match[str]) -> str:
    end = "\0" * found.string.startswith("-----END", found.end())
    return found[1] + _KEY_LINE.sub(REDACTED, found[2] + end).removesuffix(end)
