import argparse
import ast
import contextlib
import dataclasses
import inspect
import sys
import typing
from pathlib import Path

import pytest

from codetune import spy
from codetune.spy import decode, decode_leniently, encode
from codetune.spy.equivalence import same_program
from codetune.spy.grammar import PLACEHOLDERS
from tests import tiny
from tests.spy import programs
from tests.spy.examples import EXAMPLES

NEWER_THAN_3_11 = [
    "type Pair[T: int = int, *Ts, **P] = tuple[T, *Ts]\n",
    "def first[T](items: list[T]) -> T:\n    return items[0]\n",
    "class Box[T](Base):\n    pass\n",
    'x = f"{d["a b"]} {f"{y!r:>{w}}"} {", ".join(z)}"\n',
    'x = f"{\n  a  # why "not"\n}"\n',
    'x = t"{a} {d["b c"]}" t"e"\n',
    "try:\n    a\nexcept A, B:\n    b\n",
]


def test_generated_programs_keep_their_tree_strings_and_comments():
    valid = [
        (text, meant) for text in map(programs.program, range(1200)) if (meant := programs.meaning(text))
    ]
    assert len(valid) > 900
    for text, meant in valid:
        assert programs.meaning(decode(encode(text))) == meant, text


@pytest.mark.parametrize("module", [argparse, dataclasses, inspect, typing])
def test_real_modules_come_back(module):
    text = inspect.getsource(module)
    assert programs.meaning(decode(encode(text))) == programs.meaning(text)


@pytest.mark.parametrize("python", EXAMPLES)
def test_the_examples_come_back(python):
    assert same_program(python, decode(EXAMPLES[python]))


@pytest.mark.parametrize("python", NEWER_THAN_3_11)
def test_new_syntax_comes_back_on_any_interpreter(python):
    assert decode(encode(python)) == python


def test_the_judge_sees_a_difference_in_new_syntax():
    assert same_program("type X = a - b", "type  X=(a-b)") is True
    assert same_program("type X = a - b", "type X = a, -b") is False
    assert same_program("x = 1  # a", "x = 1  # b") is False


def test_conventional_python_comes_back_to_the_letter():
    text = '''"""A module."""

import os
from typing import Any


@cache
def area(w: int, h: int = 1, *rest, **named) -> int:  # noqa: D103
    # A line of its own.
    if w >= 0 and h is not None:
        return w * -h + items[1:-1] ** 2  # type: ignore
    log("bad", [w, -h], key=lambda x: x.y)
    return {k: v for k, v in named.items() if not v}
'''
    assert decode(encode(text)) == text


@pytest.mark.parametrize(
    ("spy", "python"),
    [
        ("a,b=c<line_sep><line_sep>f(a,b)", "a, b = c\nf(a, b)\n"),
        ("a<notin>b<isnot>c", "a not in b is not c\n"),
    ],
)
def test_the_papers_spellings_are_read(spy, python):
    assert decode(spy) == python


@pytest.mark.slow
def test_damaged_python_is_refused_or_comes_back():
    came_back = 0
    for seed in range(2500):
        text = programs.damaged(programs.program(seed % 200), seed, programs.SPLINTERS)
        if (meant := programs.meaning(text)) is None:
            with contextlib.suppress(ValueError):
                encode(text)
        else:
            assert programs.meaning(decode(encode(text))) == meant, text
            came_back += 1
    assert came_back > 200


def test_damaged_spy_gives_python_or_a_position():
    texts, refused = [encode(tiny.program(number)) for number in range(20)], 0
    for seed in range(2000):
        text = programs.damaged(texts[seed % 20], seed, [*programs.SPLINTERS, *PLACEHOLDERS])
        decoded = decode_leniently(text)
        if decoded.is_complete:
            assert programs.meaning(decode(text)), text
        else:
            refused += 1
            with pytest.raises(ValueError, match=r"line \d+, column \d+"):
                decode(text)
    assert 500 < refused < 1900


@pytest.mark.parametrize(
    ("spy", "python", "problem"),
    [
        (
            "<def_stmt>f a<block_start>x=1<line_sep><return>a+",
            "def f(a):\n    x = 1\n    return a +\n",
            "inside a block",
        ),
        ("x=1<line_sep>y='ab", "x = 1\ny = 'ab\n", "never closed"),
        ("x=1<if_stmt>x:\n    y = 2", "x = 1\nif x:\n", "line break"),
        ("x=1<line_sep>\0", "x = 1\n", "null"),
        ("x=1<block_end>y=2", "x = 1\n", "ends no block"),
        ("x=1<line_sep>y==<line_sep>z=3", "x = 1\ny = =\n", "not valid"),
    ],
)
def test_broken_output_is_readable_up_to_the_fault(spy, python, problem):
    decoded = decode_leniently(spy)
    assert decoded.python == python
    assert problem in decoded.problem


@pytest.mark.slow
def test_huge_chains_and_deep_brackets_do_not_stop_a_run(prepare):
    chain, nested = "x = (a" + "\n+ a" * 100_000 + ")\n", "x = " + "[abc,\n" * 500 + "]" * 500 + "\n"
    folder = prepare(
        [{"content": t, "path": "a.py"} for t in (chain, nested, tiny.program(0))], "--workers", 2
    )
    assert len(folder.ledger) == 3
    assert folder.ledger[2]["dropped"] is None
    assert decode(encode(chain)).count("+") == 100_000


def test_spy_check_drops_a_document_that_would_not_come_back(prepare, monkeypatch):
    texts = [tiny.program(0), "total = first - second\n", NEWER_THAN_3_11[0]]
    assert len(prepare(texts, "--spy-check").kept) == 3
    monkeypatch.setattr(
        "codetune.preprocess.curation.rewrite.encode", lambda text: encode(text).replace("t-s", "t -s")
    )
    assert prepare(texts, "--spy-check").dropped == {"spy_mismatch": 1}


@pytest.mark.parametrize(
    "python",
    [
        "from ....import z",
        "from.import z",
        "x = [1.for y in z]",
        "x = ...if y else 1.or 2",
        "from .a.b import c",
    ],
)
def test_a_keyword_after_a_dot_is_a_keyword(python):
    assert ast.dump(ast.parse(spy.decode(spy.encode(python)))) == ast.dump(ast.parse(python))


@pytest.mark.parametrize("opening", ["\n\n", "#!/bin/python\n\n"])
@pytest.mark.parametrize(
    "comment", ["# Huffman coding: build the tree", "# Output coding: ascii", "# coding=utf-16"]
)
def test_a_comment_does_not_become_a_coding_line(codetune, opening, comment):
    Path("a.spy").write_text(spy.encode(f"{opening}{comment}\nx = 'é'\n"))
    codetune("spy", "decode", "a.spy", "--out", "a.py").ok()
    exec(Path("a.py").read_bytes(), names := {})
    assert names["x"] == "é"
    assert comment in Path("a.py").read_text()


def test_what_libcst_cannot_read_costs_only_its_own_document(prepare):
    folder = prepare(['x = t"a" t"b"\n', tiny.program(0)], "--spy-check")
    assert folder.dropped == ({"spy_unchecked": 1} if sys.version_info < (3, 14) else {})
