"""Texts that are nearly Python, for the compiled encoder's quick syntax check."""

import keyword
import random
import re
import sys

from codetune.spy.syntax import parse_by_cpython

TOKENS = [
    *keyword.kwlist,
    *[
        "a",
        "match",
        "case",
        "type",
        "é",
        "€",
        "1",
        "01",
        "1_",
        "1.",
        "0x",
        "0b2",
        "'s'",
        "b's'",
        "f'{a}'",
        "t''",
    ],
    *[
        "**",
        "//",
        "<<",
        "==",
        "!=",
        "<=",
        "->",
        ":=",
        "+=",
        "**=",
        "...",
        "()",
        "[]",
        "#\n",
        "\\\n",
        "\n ",
        "\n\t",
    ],
    *"()[]{},:;.=*/-~@|<!\n",
]
# Each has a ~ where tokens are put.
PLACES = [
    *["~", "a ~", "~ a", "a ~ a", "~ = a", "a = ~", "f(~)", "f(a ~)", "a[~]", "[a ~]", "{a ~}", "(~ a)"],
    *["def f(~): a", "def f(a ~): a", "lambda ~: a", "for ~ in a: a", "with a ~: a", "from ~ import a"],
    *["if a:\n ~", "if a: a\n~: a", "try: a\n~: a", "f'{~}'", "f'{a~}'", "del ~"],
]
EVERYDAY = [
    "import a.b as c, d\nfrom . import (a as b, c,)\nfrom ..a.b import *\nglobal a, b",
    "a = b, *c = [d.e, (f[0], g)] = yield h, *i",
    "a.b += 1; c: d[e] = f; g[0]: h; del a, (b.c, [d[0]]); pass;",
    "x = a if not b or -c ** ~d < e else lambda f, /, g=1, *h, i, **j: k is not l not in m",
    "f(a, *b, c=1, *d, **e, g=2,)(h for i, j in k if l)[1:2, ::3, ...].m",
    "x = [a async for (b, *c) in d for e.f in g], {a: b, **c}, {a, *b}, {a: b for a in c}, (a := 1), (yield from a)",
    "@a.b(c)\n@d\nasync def f(a: b, c=1, /, d: e = 2, *, f, g=3, **h: i) -> j:\n    return await a, b",
    "class A(b, c=d):\n    '''Text.'''\n\n    # Note\n    def f(*a): assert a, b\nclass B: ...",
    "if a := b:\n    c\nelif d:\n  if e: f\nelse:\n    raise g from h\nwhile a: break\nelse: continue",
    "try:\n    a\nexcept (b, c) as d:\n    raise\nexcept:\n    e\nelse:\n    f\nfinally:\n    g\ntry: a\nfinally: b",
    "for a, b in c, d:\n    with e as f, g() as (h, i), j: k\nelse:\n    match = l + \\\n      m\n    match.n()",
    "x = 0, 00, 1_000, 0xF_f, 0o17, 0b1_0, 1.5e-1_0, .5j, 1..real, 09.5",
    r"""x = 'a\n\x41\u00e9\U0001F600é' r'\x' U"b", b'\x00' Rb'\N'""",
    r"""x = f'{a!r:>{b}.2f} {{c}} {d["e"] = }\t{f(g, h=1) != 2}' rf"\{a}\d" f'''{a:#x}"'''""",
    "x = (a,  # Note\n     'b'  # Note\n     'c',\n)  # Note\r\n\r\ny = {\r\n}",
]
_PIECE = re.compile(r"\w+|[^\w]")
_CHARACTERS = "'\"\\{}:!=_#0189eEjxXuUNbrf. \t\r\f"


def with_slips(text, seed):
    """Return a text in which one or two words, signs or lines are left out, added, replaced or swapped."""
    chance = random.Random(seed)
    for _ in range(chance.randint(1, 2)):
        cut = chance.choice(
            [_PIECE.findall, _PIECE.findall, list, lambda text: text.splitlines(keepends=True)]
        )
        pieces = cut(text) or [""]
        place, other = chance.randrange(len(pieces)), chance.randrange(len(pieces))
        new = chance.choice([f" {chance.choice(TOKENS)} ", chance.choice(_CHARACTERS), pieces[other]])
        slip = chance.choice(["leave out", "add", "replace", "swap"])
        if slip == "swap":
            pieces[place], pieces[other] = pieces[other], pieces[place]
        else:
            pieces[place] = {"leave out": "", "add": new + pieces[place], "replace": new}[slip]
        text = "".join(pieces)
    return text


def is_valid_for_cpython(text):
    """Before Python 3.12, its f-strings allowed less than those of the grammar that SPy follows."""
    has_fields = re.search(r"""(?i)(?:f|fr)['"]""", text)
    return bool(parse_by_cpython(text) or (has_fields and sys.version_info < (3, 12)))
