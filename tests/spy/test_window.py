import contextlib

import pytest

from codetune.spy import encode
from codetune.spy.prefix_state import State, advance
from codetune.spy.window import NotPythonError, encode_window
from tests import tiny
from tests.spy import programs

OPEN = {
    "def f(a, b):": "<def_stmt>f a b",
    "def f(a, b):\n    ": "<def_stmt>f a b<block_start>",
    'def f():\n    """Doc."""\n': '<def_stmt>f <block_start>"""Doc."""',
    "def is_ev": "<def_stmt>is_ev",
    "def f(a, ": "<def_stmt>f a ",
    "if a:\n    x = max(a, [b,": "<if_stmt>a<block_start>x=max(a [b ",
    "for a, b in ": "<for_stmt>a,b ",
    "from os import ": "<import_from_stmt>os ",
    "x = 'half a str": "x='half a str",
    "# Sort a list": "# Sort a list",
    "if a:\n  if b:\n    c\n  ": "<if_stmt>a<block_start><if_stmt>b<block_start>c",
}


@pytest.mark.parametrize("python", OPEN)
def test_a_prompt_leaves_its_blocks_and_brackets_open(python):
    assert encode_window(python).spy == OPEN[python]


def test_prose_is_no_prompt():
    with pytest.raises(NotPythonError):
        encode_window("Write a function that sorts a list")


@pytest.mark.parametrize(
    "text",
    [
        "#!/bin/bash\nls -",
        "set -e\ncd /tmp\nmkdir -p ",
        "name: CI\njobs:\n  test:\n    runs-on: ",
        "local x = 1\nif x then\n  ",
        '# Tools.\nname = "a"\n[tool.ruff]\nfix = ',
        '{\n  "private": true,\n  "name": ',
    ],
)
def test_settings_and_scripts_are_no_python(text):
    with pytest.raises(NotPythonError):
        encode_window(text)


def test_any_start_of_a_program_is_a_prompt():
    text = (
        tiny.program(1, functions=1)
        + "from a import (b, c)\nasync def f():\n    match a:\n        case [1, x]:\n"
    )
    text += "            y = x != 1.5e-3\n        case _:\n            pass\n"
    for end in range(len(text) + 1):
        assert advance(State(), encode_window(text[:end]).spy) is not None, text[:end]


def test_odd_prompts_raise_nothing_but_value_errors():
    taken = 0
    for seed in range(600):
        text = programs.program(seed)
        with contextlib.suppress(ValueError):
            encode_window(text[: seed * 7919 % len(text)])
            taken += 1
    assert taken > 300


def test_the_lexer_allows_all_that_the_encoder_writes():
    texts = list(filter(programs.meaning, map(programs.program, range(400))))
    assert len(texts) > 100
    for text in texts:
        state = advance(State(), encode(text))
        assert state is not None, text
        assert state.may_end, text


@pytest.mark.parametrize(
    "spy",
    [
        "x=1\n",
        "'a\n",
        "f(a]",
        "a<b",
        "<block_end>",
        "x<block_start>",
        "f(a<line_sep>",
        "<if_stmt>a<line_sep>",
        "f( ",
        "<return> a",
        "a<l> b",
        "x= 1",
        "<if_stmt> a",
    ],
)
def test_the_lexer_rules_out_what_cannot_be_spy(spy):
    assert advance(State(), spy) is None
