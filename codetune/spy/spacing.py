"""Turns one SPy statement into one line of Python, spaced by convention. Its literals are still lifted out."""

import functools
import re

from codetune.spy import grammar
from codetune.spy.grammar import CLOSERS, CONCAT, OPENERS

_TOKEN = re.compile(rf"{grammar.STRING}|{grammar.NAME}|{grammar.NUMBER}|<[a-z_]+>|:=|\.\.\.|[^\n]")
_CONSTANTS = {name: grammar.WORDS[name] for name in ("<true>", "<false>", "<none>", "<ellipsis>")}
_WORDS = {name: text for name, text in grammar.WORDS.items() if name not in _CONSTANTS}
_WORDS |= {"<notin>": "not in", "<isnot>": "is not", ":=": ":="}
_SYMBOLS = frozenset("+-/%&|^@~*")
_SPECIAL = frozenset([*"()[]{} ,.:=#", CONCAT, *_SYMBOLS, *_WORDS])
_SHORT = 200


def python_line(opener: str, body: str) -> str:
    """Return a statement's Python without checking it. `opener` is its `_stmt` placeholder, if it has one."""
    if len(body) <= _SHORT:
        return _recent_line(opener, body)
    return _line(opener, body)


def _line(opener: str, body: str) -> str:
    """Do the work of `python_line`, without its cache."""
    if not opener:
        return _expression(_TOKEN.findall(body))
    if opener.startswith("<async_keyword>"):
        return "async " + _line(opener.removeprefix("<async_keyword>"), body)
    keyword = grammar.STATEMENTS[opener]
    if opener == "<import_from_stmt>":
        return _import_from(body)
    tokens = _TOKEN.findall(body.removeprefix(" ") if opener == "<import_from_future_stmt>" else body)
    if opener in ("<def_stmt>", "<class_stmt>", "<type_stmt>") and tokens[1:2] == ["["]:
        end = grammar.after_bracket(tokens, 1)
        if tokens[end - 1] == "]":  # `f[T: int]` becomes one token, so that it is not spaced as a slice.
            tokens[:end] = [f"{_expression(tokens[:1])}[{_expression(tokens[2 : end - 1])}]"]
    if opener == "<for_stmt>":
        return _expression(["<for>", *tokens])
    text = _expression(_with_brackets(tokens) if opener == "<def_stmt>" else tokens)
    return f"{keyword} {text}" if text else keyword


_recent_line = functools.lru_cache(4096)(_line)


def _import_from(body: str) -> str:
    """Turn `os path sep` into `from os import path, sep`."""
    module, space, names = body.partition(" ")
    module = module.replace("<ellipsis>", "...")
    if "<" in module:  # This is no valid module, but even wrong Python must show no placeholder.
        module = _line("", module)
    return f"from {module} import {_line('', names)}" if space else f"from {module}"


def _with_brackets(tokens: list[str]) -> list[str]:
    """Put a signature's parameters in brackets. They run from the space after its name to its arrow."""
    if not tokens or tokens[1:2] == ["("]:
        return tokens
    end = tokens.index("<arrow>") if "<arrow>" in tokens else len(tokens)
    has_separator = tokens[1:2] in ([" "], [","])
    first = 2 if has_separator else 1
    return [tokens[0], "(", *tokens[first:end], ")", *tokens[end:]]


def _expression(tokens: list[str]) -> str:
    """Spell SPy's tokens as Python, spaced by PEP 8. A space token is a comma, or the `in` after a `for`."""
    out: list[str] = []
    # What is open: a bracket, "for" until its `in`, "lambda" until its colon, ":" after a parameter's colon.
    inside = [""]
    after_operand = False
    gap = ""  # The space that the last token wants after itself, unless a comma, colon or closer follows.
    for token in tokens:
        if token not in _SPECIAL:
            # Two operands in a row are an error, which the space keeps from turning into one valid name.
            out.append((" " if after_operand else gap) + _CONSTANTS.get(token, token))
            after_operand = True
            gap = ""
        elif token == ".":
            out.append(gap + token)
            after_operand = False
            gap = ""
        elif token in OPENERS:
            out.append(gap + token)
            inside.append(token)
            after_operand = False
            gap = ""
        elif token in CLOSERS:
            out.append(token)
            # The bracket closes, and with it all that was opened inside it.
            while len(inside) > 1 and inside.pop() not in OPENERS:
                pass
            after_operand = True
            gap = ""
        elif token == " " and inside[-1] == "for":
            out.append(" in")
            inside.pop()
            after_operand = False
            gap = " "
        elif token in " ,":
            out.append(",")
            if inside[-1] == ":":
                inside.pop()
            after_operand = False
            gap = " "
        elif token == "=":
            gap = " " if inside[-1] in ("", ":") else ""
            out.append(gap + token)
            after_operand = False
        elif token == ":":
            is_slice = inside[-1] == "["
            out.append(gap + token if is_slice else token)
            if inside[-1] == "lambda":
                inside.pop()
            elif inside[-1] == "(":
                inside.append(":")
            after_operand = False
            gap = "" if is_slice else " "
        elif token in _SYMBOLS:  # Binary after an operand, as in `a - b`, and else unary.
            out.append((" " if after_operand else gap) + token)
            gap = " " if after_operand else ""
            after_operand = False
        elif token == "#":
            out.append("  #")
        elif token == CONCAT:
            after_operand = False
            gap = " "
        else:  # A keyword or an operator.
            out.append((" " if after_operand else gap) + _WORDS[token])
            if token in ("<for>", "<lambda>"):
                inside.append(_WORDS[token])
            after_operand = False
            gap = " "
    return "".join(out)
