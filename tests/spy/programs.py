"""Seeded programs in odd layouts, seeded damage to a text, and what CPython says a program is."""

import ast
import io
import random
import re
import tokenize
import warnings

NAMES = ["a", "b", "match", "case", "type", "_", "é", "rb", "f", "print", "e1", "j"]
ATOMS = [
    *NAMES,
    *["0", "1_0", "1.", ".5", "1e-3", "0xfe", "2j", "True", "None", "...", "()", "[]", "{}"],
    *["''", "'a <b> # c'", '"<true>, d"', "r'\\''", "'''a\n  b'''", "f'{a!r:>{b}} {{'", "f\"{a['b c']}\""],
]
BINARY = "+,-,*,**,/,//,%,@,&,|,^,<<,>>,<,>,<=,>=,==,!=,and,or,in,is,not in,is not"
# In these, E is an expression, T a target, N a name, P parameters and ~ a place for odd white space.
EXPRESSIONS = [
    *[
        "(~E~)",
        "(~E~,~)",
        "(E,~*N)",
        "[E,~E~]",
        "{E:~E,~**N}",
        "{E,}",
        "N(~E,~*N,~k=E,~**N~)",
        "N(E for T in N)",
    ],
    *[
        "N[E]",
        "N[E:E,~::N]",
        "N[:,]",
        "N.N",
        "(1 .real)",
        "-N",
        "(not E)",
        "(~N if E else E)",
        "(lambda P: E)",
    ],
    *["(N := E)", "[E for T in (E) if N for T in N]", "{N: E async for T in N}", "(await N)", "(yield)"],
    *["(yield from E)", "('a'~f'{b}'~\"c\")", "(b'a'~rb'b')"],
]
TARGETS = ["N", "N, N", "N,", "(N, N)", "[N, *N]", "N.N", "N[a in b]", "*N, (N, N)"]
PARAMETERS = ["", "a", "a, b=E", "*a, **b", "a, /, b, *, c=E", "a,"]
SIMPLE = [
    *[
        "E",
        "E, E",
        "E,",
        "T = E",
        "T = T = *N, E",
        "N: E = E",
        "N: E",
        "N += E",
        "N **= E",
        "N >>= E",
        "N @= E",
    ],
    *[
        "return",
        "return E, E",
        "raise E from E",
        "raise",
        "del N, N.N",
        "assert E, E",
        "pass",
        "break",
        "yield E",
    ],
    *[
        "global a, b",
        "import a.b as c, d",
        "from . import a",
        "from ...a.b import (~c as d,~e,~)",
        "from a import *",
    ],
    *["from __future__ import annotations", "from .. import (a)", "N = \\\n E"],
]
COMPOUND = [
    ["if E"],
    ["if E", "elif E", "else"],
    ["while E", "else"],
    ["for T in E, E", "else"],
    ["async for T in E"],
    ["try", "except (E) as a", "except", "else", "finally"],
    ["try", "except* N"],
    ["with E as N, E"],
    ["async with (N as N,~N as N,)"],
    ["def N(~P~)"],
    ["@E", "@N", "async def N(a: E = E,~*b: E) -> E"],
    ["class N"],
    ["@N", "class N(N, k=E)"],
    ["if lambda: N"],
]
PATTERNS = ["1 | -2", "[a, *_]", "a, b", "{'k': a, **b}", "A(b, c=1) as d", "a.b", "_ if E", "'a' 'b'"]
SPLINTERS = [*"()[]{}'\"#\\\n\t ,.:;=*<>@\f\r", "'''", "f'", "lambda ", " for ", " in ", "match ", "async "]


class Writer:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.pick = self.chance.choice
        self.comments = 0

    def comment(self):
        self.comments += 1
        return f"# {self.comments} " + self.pick(["", "it's", "<line_sep>", '"(', "a,  b \\"])

    def fill(self, form, depth):
        def part(found):
            match found[0]:
                case "E":
                    return self.expression(depth - 1)
                case "~":
                    return self.pick(["", "", " ", " ", "\n", "\n\t ", f" {self.comment()}\n"])
                case "N":
                    return self.pick(NAMES)
            return self.fill(self.pick(TARGETS if found[0] == "T" else PARAMETERS), depth - 1)

        return re.sub(r"\b[ETNP]\b|~", part, form)

    def expression(self, depth):
        if depth <= 0 or self.chance.random() < 0.3:
            return self.pick(ATOMS)
        if self.chance.random() < 0.3:
            return f"{self.expression(depth - 1)} {self.pick(BINARY.split(','))} {self.expression(depth - 1)}"
        return self.fill(self.pick(EXPRESSIONS), depth)

    def ending(self):
        return self.pick(
            ["\n", "\n", "\n", " \n\n", f"  {self.comment()}\n", f"\n {self.comment()}\n", "\n\f\n"]
        )

    def simple(self):
        statements = [self.fill(self.pick(SIMPLE), 3) for _ in range(self.pick([1, 1, 1, 2]))]
        return "; ".join(statements) + self.pick(["", "", "", ";"]) + self.ending()

    def clause(self, header, indent, depth):
        text = indent + self.fill(header, 3)
        if header.startswith("@"):
            return text + self.ending()
        if self.chance.random() < 0.3:
            return f"{text}: {self.simple()}"
        return f"{text}:{self.ending()}{self.block(indent + self.pick([' ', '    ', chr(9)]), depth - 1)}"

    def block(self, indent, depth):
        text = ""
        for _ in range(self.chance.randint(1, 3)):
            kind = self.chance.random() if depth > 0 else 1
            if kind < 0.07:
                text += f"{indent}match {self.expression(2)}:{self.ending()}"
                text += "".join(
                    self.clause(f"case {self.pick(PATTERNS)}", indent + "  ", depth) for _ in "ab"
                )
            elif kind < 0.5:
                text += "".join(self.clause(header, indent, depth) for header in self.pick(COMPOUND))
            else:
                text += indent + self.simple()
        return text


def program(seed):
    writer = Writer(seed)
    return writer.block("", 2).replace("\n", writer.pick(["\n", "\n", "\r\n"]))


def damaged(text, seed, splinters):
    """`text` with a few parts cut out, repeated or replaced by one of `splinters`."""
    chance = random.Random(seed)
    for _ in range(chance.randint(1, 3)):
        start = chance.randint(0, len(text))
        end = start + chance.choice([0, 0, 1, 1, 3, 20])
        text = (
            text[:start] + chance.choice(["", text[start:end] * 2, *chance.sample(splinters, 2)]) + text[end:]
        )
    return text


def meaning(text):
    """The tree, the strings and the comments, by CPython's own parser and tokenizer. None if it does not parse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.dump(ast.parse(text))
            tokens = list(tokenize.generate_tokens(io.StringIO(text, newline=None).readline))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return None
    return tree, [token.string for token in tokens if token.type in (tokenize.STRING, tokenize.COMMENT)]
