"""Replaces people's e-mail addresses, as BigCode does for The Stack."""

import re

from codetune.redaction.shapes import REDACTED

STAND_IN = f"{REDACTED}@example.com"

# A list of endings, because `icon@2x.png`, `this@Outer.name` and `a@b.T` have the same shape. Of the countries, those
# are left out whose code is far more often a file's extension or an attribute, such as py, sh and id.
_ENDINGS = (
    "com|org|net|edu|gov|mil|info|biz|io|ai|co|dev|app|tech|cloud|xyz|me|email|online|site|name|pro|eu"
    "|design|digital|studio|agency|software|solutions|consulting|academy|ninja|lk|np|lb|uy|ec|ve"
    "|ar|at|au|bd|be|bg|br|by|ca|cc|ch|cl|cn|cx|cz|de|dk|ee|eg|es|fi|fm|fr|gr|hk|hr|hu|ie|il|in|ir|is|it|jp|ke|kr|kz"
    r"|li|lt|lu|lv|mx|my|ng|nl|no|nu|nz|ph|pk|pl|pt|ro|ru|se|sg|si|sk|su|th|tr|tv|tw|ua|uk|us|vn|za|(?:ac|co)\.[a-z]{2}"
)
# It opens with a literal, for which the search is quick. The part before it is then found backwards.
_DOMAIN = re.compile(
    rf"@(?:[A-Za-z0-9][A-Za-z0-9-]{{0,62}}\.){{1,6}}(?:{_ENDINGS}|{_ENDINGS.upper()}|Com)(?![\w(\[-]|\.\w)"
)
_MAILBOX = re.compile(r"(?:\\[nrt]|%[0-9]?[sd@])?+([^\W_][\w.+-]*)?\Z")
_LONGEST_MAILBOX = 64
_IN_A_URL = re.compile(r"://[^\s/?\"'<>]*\Z")
_NOBODYS_DOMAIN = re.compile(
    r"(?:^|[.-])(?:example\d*|examples|test\d*|domain|foo|bar|baz|foobar|acme|somewhere|localhost|host|[a-z]"
    r"|(?:your|my|some|other)?-?(?:company|domain|site|server)|openssh|libssh|self|this)\.(?:\w+\.)?\w+$|^email\.com$"
)
_NOBODYS_MAILBOX = re.compile(
    r"git|hg|no-?reply|(?:test|user|foo|bar|example|dummy|fake)[\w.+-]?\d*|username|name|e?mail|someone|somebody|nobody"
    r"|you|your(?:[._-]?(?:e?mail|name|user)[\w.-]*)?|(?:john|jane)[._]?doe|first[._]?last|firstname[._]?lastname|x+|[a-z]|this|self|return|redacted"
)


def redact_emails(text: str) -> str:
    """Return a text without its addresses. Placeholders and those of example domains stay."""
    parts = []
    done = 0  # The text up to here is in `parts`.
    for domain in _DOMAIN.finditer(text):
        before = text[max(domain.start() - _LONGEST_MAILBOX, done) : domain.start()]
        found = _MAILBOX.search(before)
        mailbox = found[1] if found else None
        if not mailbox or _IN_A_URL.search(before):
            continue
        if _NOBODYS_MAILBOX.fullmatch(mailbox.lower()) or _NOBODYS_DOMAIN.search(domain[0][1:].lower()):
            continue
        parts += [text[done : domain.start() - len(mailbox)], STAND_IN]
        done = domain.end()
    return "".join([*parts, text[done:]]) if parts else text
