"""Finds the credentials that have a shape of their own: private keys, services' tokens and passwords in URLs."""

import re

REDACTED = "REDACTED"
_LONG_ENOUGH_ALONE = 31  # Characters.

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

# For RE2. A text that this does not match has no such secret.
MAY_HOLD_SHAPED_SECRET = f"{_FOR_RE2}|{_KEY_OPENS}"


def redact_shaped(text: str) -> str:
    text = _AWS_SECRET.sub(REDACTED, text) if _AWS_ID.search(text) else text
    return _TOKEN.sub(_without_token, _KEY.sub(_without_key, text))


def shaped_secrets(text: str) -> set[str]:
    """Return the secrets that are long enough to be searched for alone, in other texts."""
    secrets = {found[found.lastindex or 0] for found in _TOKEN.finditer(text)}
    if _AWS_ID.search(text):
        secrets.update(_AWS_SECRET.findall(text))
    return {secret for secret in secrets if len(secret) >= _LONG_ENOUGH_ALONE}


def _without_token(found: re.Match[str]) -> str:
    """Return a match of `_TOKEN` with its secret replaced, unless that is a stand-in such as `password`."""
    whole = found[0]
    secret_group = found.lastindex or 0  # Only one group matches. The 0 is for the type checker.
    start, end = (place - found.start() for place in found.span(secret_group))
    return whole if _STAND_IN.fullmatch(whole[start:end]) else whole[:start] + REDACTED + whole[end:]


def _without_key(found: re.Match[str]) -> str:
    """Redact the lines of a private key, and keep the quotes and joins between them."""
    # A null shows `_KEY_LINE` where a whole key ends, so that it can find the short last line.
    end = "\0" if found.string.startswith("-----END", found.end()) else ""
    return found[1] + _KEY_LINE.sub(REDACTED, found[2] + end).removesuffix(end)
