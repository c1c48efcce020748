"""What a model's SPy becomes after the user's own text."""

import ast
import random

import pytest

from codetune.spy.continuation import Continuation
from codetune.spy.grammar import PLACEHOLDERS
from codetune.spy.window import encode_window
from tests import tiny
from tests.spy.oracle import true_answer

TEXT = (
    tiny.program(3, functions=2)
    + """

class Store(dict):
    @property
    def size(self) -> int:
        try:
            return sum(
                len(value)  # In bytes.
                for value in self.values()
            )
        except (TypeError, KeyError) as error:
            raise ValueError(f"{error!r} <b>") from error
        finally:
            self.seen = lambda x=1e-3: not x
"""
)


def tree(text):
    return ast.dump(ast.parse(text))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["    ", "  ", "\t"])
def test_the_true_spy_gives_the_same_tree_from_every_place_and_in_any_pieces(step):
    text = TEXT.replace("    ", step)
    starts = [0, *(text.index(line) for line in (f"{step}if ", "@property", "ize(self)", "try"))]
    for cursor in range(1, len(text)):
        start = random.Random(cursor).choice([start for start in starts if start < max(cursor - 60, 1)])
        window = encode_window(text[start:cursor])
        spy = true_answer(text, cursor, window)
        whole, stream = Continuation(window).feed(spy, has_ended=True), Continuation(window)
        assert tree(text[:cursor] + whole) == tree(text), (text[start:cursor], whole)
        if cursor % 5 == 0:
            assert "".join(map(stream.feed, spy)) + stream.feed("", has_ended=True) == whole


def test_broken_code_above_the_cursor_is_passed_over():
    window = encode_window("def f(:\n  x = (1,\n\n?? what\ndef g(a):\n  if a:\n    ret")
    assert window.spy.endswith("<def_stmt>g a<block_start><if_stmt>a<block_start>")
    assert Continuation(window).feed("<return>a<block_end>b=1", has_ended=True) == "urn a\n  b = 1\n"


def test_a_string_keeps_a_placeholders_text():
    assert Continuation(encode_window("x = ")).feed("'<block_end>'", has_ended=True) == "'<block_end>'\n"


def test_text_is_given_before_its_line_ends():
    assert Continuation(encode_window("x = ")).feed("max(a b") == "max(a, b"


def test_no_answer_shows_a_placeholder_or_raises():
    parts = [*PLACEHOLDERS, *"a1 ()[]:,=.", "<block_", "\n"]
    for seed in range(500):
        chance = random.Random(seed)
        stream = Continuation(encode_window(chance.choice(["", "if a:\n    ", "x = f(a, ", "def g"])))
        text = "".join(map(stream.feed, chance.choices(parts, k=12))) + stream.feed("", has_ended=True)
        assert not any(name in text for name in PLACEHOLDERS), seed
