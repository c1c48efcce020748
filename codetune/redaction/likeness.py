"""Tells a secret from what else stands under a secret's name: a placeholder, a label, or another setting's name."""

import enum
import re


class Position(enum.Enum):
    """How a value follows its name."""

    ASSIGNED = enum.auto()  # In quotes, after `=` or `:`.
    BARE = enum.auto()  # Without quotes, so that in code it would be a variable.
    SETTING = enum.auto()  # The same in a file of settings, which has no variables.
    ELEMENT = enum.auto()  # Between XML's tags.
    PASSED = enum.auto()  # As the next argument, or the next item of a list.
    FALLBACK = enum.auto()  # After `or`, `default=` and the like.


_PLACEHOLDER = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z][a-z]))(?i:your|example|dummy|fake|sample|placeholder|change.?(?:me|it|this)"
    r"|test(?![0-9][a-z])|invalid|redacted)|(?i:xxx)"
    r"|\{[\w.: ]*\}|<[\w-]*>|^\$\w+$|^\$[{(]|^%\w+%$|^@\w+@$|%\(\w+\)s|^%s|^#\{|^\{\{"  # Filled in later.
    r"|^[a-z_]+\.[a-z_]+\.[\w.]+$|^[a-z_]+#[a-z_]+$"  # A class or a route.
    r"|://|^(?:\.{0,2}|~)/[a-z_-]{2,}(?:[/.]|$)|^\.[a-z]|\.[a-z]{2,5}$"  # A place.
    r"|^\^[(\[]|\|\w+:|^[A-Za-z_.]+\(.*\)$"  # A rule or a call.
)
_WORDS = re.compile(r"(?:(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+(?![a-z]))[0-9]*+[_.:/-]?)++")
# A switch between letters and digits, or to a capital that opens no word. A random key has many, and a name few.
_SWITCH = re.compile(r"[0-9][A-Za-z]|[A-Za-z][0-9]|[a-z][A-Z](?![a-z]{2})")
_SWITCHES_OF_A_KEY = 3
_SHORTEST_KEY = 10
_SHORTEST_TOKEN = 16
_SHORTEST_PASSWORD = 6  # Unless it is one word.

_PASSWORD = re.compile(r"pass|pwd", re.IGNORECASE)
_ENVIRONMENT = re.compile(r"(?:[_-]?(?:prod|production|dev|staging|live|local|\d+))?", re.IGNORECASE)
_ONE_WORD = re.compile(r"[A-Za-z]{4,}|[0-9]{6,}|[A-Za-z]+[_-][A-Za-z]+")
_NOT_A_PASSWORD = re.compile(
    r".*(?:pass|pwd|secret|wrong|hash).*|(?:foo|bar|baz|[_-])+|test.*|.*[_-]test|(.)\1+|0?1234\d*|abcd\w*|asdf\w*|(?-i:[A-Z]+_[A-Z]+)"
    r"|none|null|nil|true|false|empty|blank|unset|unknown|undefined|default|todo|value|other|some\w*|any\w*|whatever"
    r"|string|text|char|varchar|bytes|number|boolean|hidden|enabled|disabled|mandatory|credentials|required|optional|nullable|confirmed|auto|plain(?:text)?"
    r"|user(?:name)?|name|email|login|prompt|stdin|masked|filtered|encrypted|bcrypt|incorrect|correct|valid|short"
    r"|kennwort|senha|contrasena|wachtwoord",
    re.IGNORECASE,
)
# Before a password's name, these make it the name of something else: `forgot_password`, `showPassword`.
_ABOUT_A_PASSWORD = re.compile(
    r"(?:forgot|reset|change|show|hide|has|is|ask|use|enter|edit|update|save|set|get|check|label|icon|render"
    r"""|first|second|third|last|next|final|\? ["'])[_.-]?$""",
    re.IGNORECASE,
)
# What gives the next value to a name, where a list would only go on: a lookup with a default, a setter or a #define.
_TAKES_A_VALUE = re.compile(
    r"""(?:env\w*|\.(?:get|put|set)\w*(?:<\w+>)?|fetch|config|define)\(\s*["'][\w.:-]*$"""
    r"""|\.(?:set|with)_?$|#define \w*$|\bwith (?:encrypted )?$""",
    re.IGNORECASE,
)
_OPENS_AN_ELEMENT = re.compile(
    r"<[\w:.-]*$|<(?:name|key|param-name)>[\w.-]*$|<(?:entry|property|prop|string) [^<>]*$"
)


def looks_real(value: str, before: str, name: str, suffix: str, position: Position) -> bool:
    """Tell whether a value is a real secret: a random key under any name, or a password under a password's name.

    In `DB_PASSWORD_PROD = ...`, `before` ends with "DB_", `name` is "PASSWORD" and `suffix` is "_PROD".
    """
    if _PLACEHOLDER.search(value) or not value.isascii():
        return False
    if before.lower().endswith(("public", "public_", "publickey")):
        return False
    if position is Position.SETTING and value.startswith(("&", "*", "!")):  # YAML's anchor, alias or tag.
        return False
    if position is Position.BARE and ("." in value or _WORDS.fullmatch(value)):  # It may be a variable.
        return False
    if _is_random(value, shortest=_SHORTEST_TOKEN if name.lower() == "token" else _SHORTEST_KEY):
        return True
    if not (_PASSWORD.match(name) and _ENVIRONMENT.fullmatch(suffix)):
        return False
    if position is Position.PASSED:
        return _TAKES_A_VALUE.search(before) is not None and _is_password(value, may_be_code=False)
    if position is Position.ELEMENT and not _OPENS_AN_ELEMENT.search(before):
        return False
    return _is_password(value, may_be_code=position is Position.BARE) and not _ABOUT_A_PASSWORD.search(before)


def _is_random(value: str, shortest: int) -> bool:
    """Tell whether a value looks generated, by its mix of capitals, small letters and digits."""
    if len(value) < shortest:
        return False
    # About half of random letters are capitals. A name has far fewer (camelCase), or nothing else (CONSTANT).
    if len(value) >= 20 and value.isalpha() and 0.28 < sum(map(str.isupper, value)) / len(value) < 0.85:
        return True
    return len(_SWITCH.findall(value)) >= _SWITCHES_OF_A_KEY and not _WORDS.fullmatch(value)


def _is_password(value: str, may_be_code: bool) -> bool:
    """Tell whether a person may have chosen a value as a password. One that `may_be_code` needs more evidence."""
    if _ONE_WORD.fullmatch(value):
        return not may_be_code and not _NOT_A_PASSWORD.fullmatch(value)
    if len(value) < _SHORTEST_PASSWORD or not re.search("[A-Za-z]", value):
        return False
    switches = len(_SWITCH.findall(value))
    if may_be_code:
        return value[0].isalnum() and (bool(re.search("[!@#]", value)) or switches >= 2)
    has_sign = re.search("[!@#$%^&*]", value) is not None
    words = re.findall("[a-z]+", value.lower())
    is_phrase = len(words) >= 3 and not re.search(r"(?i)pass|pwd|secret|\.", value)
    return has_sign or is_phrase or switches >= 1
