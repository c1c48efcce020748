import pytest

from codetune.spy import encode
from tests.spy.examples import EXAMPLES


@pytest.mark.parametrize("python", EXAMPLES)
def test_the_grammar_by_example(python):
    assert encode(python) == EXAMPLES[python]


@pytest.mark.parametrize(
    ("text", "position"),
    [
        ("x = 1\ny = (", "line 2"),
        ("a\n  b", "line 2"),
        ("'\0'", "column 2"),
        ("'\ud800'", "column 2"),
        ("lazy import a", "line 1"),
    ],
)
def test_bad_python_raises_with_its_position(text, position):
    with pytest.raises(ValueError, match=position):
        encode(text)
