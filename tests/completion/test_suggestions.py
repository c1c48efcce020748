"""Where a suggestion ends: with its line or block, where its confidence falls, or at the text after the cursor."""

import pytest

from codetune.completion.code import Code
from codetune.completion.endings import CompletionFilter
from codetune.completion.lexing import lexer_for
from codetune.completion.suggestion import Suggestion
from codetune.inference.constraints import Constraint, TokenFilter

MORE = "\n\n\ndef other():\n    return 1\n"


def suggested(prefix, suffix, tokens, min_confidence=0.5):
    suggestion = Suggestion(Code(prefix, suffix), min_confidence)
    return "".join(suggestion.feed(*token) for token in tokens) + suggestion.finish(is_cut_short=False)


@pytest.mark.parametrize(
    ("prefix", "suffix", "written", "wanted"),
    [
        ("    return ", "\n", "w * h" + MORE, "w * h\n"),
        ("    x = ", "\n", "f(\n        1,\n    )\n    y = 2\n", "f(\n        1,\n    )\n"),
        ("    x = f(", ")\n", "1,\n        2", "1,\n"),
        ("    x = 1", "\n", "\n    y = 2\n    z = 3\n", "\n    y = 2\n"),
        (
            "def f():\n    ",
            "\n",
            "if a:\n        b()\n\n    return c" + MORE,
            "if a:\n        b()\n\n    return c\n",
        ),
        ("def f():\r\n    ", "\r\n", "a()\r\n    b()\r\nc()", "a()\r\n    b()\r\n"),
        ("x = 1\n", "", "func f() {\n\tg()\n}\n\nfunc h() {", "func f() {\n\tg()\n}\n"),
        ("    ", "\n", "a = 1\n" + "    print(a + 1)\n" * 9, "a = 1\n" + "    print(a + 1)\n" * 2),
        ("    ", "\n", "a()\n    b()\n" + "    a()\n    b()\n" * 9, "a()\n    b()\n    a()\n"),
        ("m = ", "\n", "[\n" + " [0, 0, 0],\n" * 3 + "]\nn = 1\n", "[\n" + " [0, 0, 0],\n" * 3 + "]\n"),
        ("m = ", "\n", "{\n    1: 2,\n}\nn = 1\n", "{\n    1: 2,\n}\n"),
        ("if (", "\n  body()\n}", "a) {\n  other()\n}\n", "a) {\n"),
        ('    """', "\n", 'Add.\n\n    More.\n    """\n    x = 1\n', 'Add.\n\n    More.\n    """\n'),
        ("m = ", "\n", "/[(]/;\nn = 1;\n", "/[(]/;\n"),
        ("m = ", "\n", "a + \\\n    b\nn = 1\n", "a + \\\n    b\n"),
        ("\n", "\n", "@a\nclass B:\n    c: int\n\nd = 1\n", "@a\nclass B:\n    c: int\n"),
        ("\n", "\n", "try:\n  a\nexcept B:\n  c\nd = 1\n", "try:\n  a\nexcept B:\n  c\n"),
        ("\n", "\n", "int f()\n{\n  g();\n}\nint h()\n", "int f()\n{\n  g();\n}\n"),
        ("    ", "\n\n    return total\n", "a = 1\n    return total\n    more", "a = 1\n"),
        ("    ", "\n", "a = 1\n    b = cut_in_the_mi", "a = 1\n"),
    ],
)
def test_a_completion_ends_with_its_line_or_block(prefix, suffix, written, wanted):
    for size in (1, 3, 1000):
        ending = CompletionFilter(Code(prefix, suffix), lexer_for(None))
        pieces = [ending.feed(written[start : start + size]) for start in range(0, len(written), size)]
        assert "".join(pieces) + ending.finish(is_cut_short=True) == wanted


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [
        ([("self", 0.9), (".", 0.9), ("size", 0.5)], "self."),
        ([("self", 0.9), (".", 0.9), ("get", 0.9), ("_size", 0.5)], "self."),
        ([("self", 0.9), (".", 0.9), ("get", 0.9), ("(", 0.5)], "self.get"),
        ([("total", 0.8), (" +", 0.8), (" size", 0.8), (" -", 0.8)], "total + size"),
        ([("tot", 0.4), ("al", 0.5), (" +", 1)], "total"),
        ([("tot", 0.4), ("al", 0.2), (" +", 1)], ""),
        ([("1", 1), (")", 1), ("\n", 1)], ""),
        ([("total", 0.9), ("\n", 0.1)], "total"),
    ],
)
def test_a_suggestion_ends_between_words_where_its_chance_falls_below_a_half(tokens, wanted):
    assert suggested("x = ", "\n", tokens) == wanted


def test_a_confident_block_comes_whole_and_a_doubted_line_of_it_not_at_all():
    lines = ["if a:", "\n        b()", "\n    c", "()", "\n\n\ndef"]
    sure = [(text, 0.95) for text in lines]
    assert suggested("def f():\n    ", "\n", sure) == "if a:\n        b()\n    c()\n"
    assert suggested("def f():\n    ", "\n", [*sure[:3], ("()", 0.1)]) == "if a:\n        b()\n"


def test_only_the_first_word_of_a_next_line_may_be_unsure():
    tokens = [("\n    return", 0.6), (" compute", 0.6), ("(x)", 1), ("\n", 1)]
    assert suggested("def f(x):", "\n", tokens) == ""


def test_without_a_least_confidence_the_line_is_whole():
    assert suggested("x = ", "\n", [("a", 0.01), ("\n", 0.01)], min_confidence=0) == "a\n"


@pytest.mark.parametrize(
    ("before", "written", "after", "wanted"),
    [
        ("print(area(", "width, height))", "))", "width, height"),
        ("print(", "area(w, h))", ")", "area(w, h)"),
        ("print(", "area(w, h)", ")", "area(w, h)"),
        ("x = items[", "index] + 1", "]", "index"),
        ('log("', 'done (all)")', '")', "done (all)"),
        ("log(", '")", first)', ")", '")", first'),
        ("if (", "count > 0) {", ") {", "count > 0"),
        ("func foo(", "a int) error {", ") {", "a int"),
        ("if (", "a > b) return;", ") {", "a > b"),
        ("call(", "first, last)", ", last)", "first"),
        ("let x = ", "a + b;", ";", "a + b"),
        ("x = {", '"a": [1]}', "}", '"a": [1]'),
    ],
)
def test_what_follows_the_cursor_is_not_written_again(before, written, after, wanted):
    assert suggested(before, after + "\n", [(written + "\n", 1)]) == wanted


def test_a_typed_indentation_is_written_again_as_training_cut_it():
    texts = ["\n", " ", "\n ", "\n   ", "\n       ", "\n        ", " x", "x"]
    token_filter = TokenFilter(texts, [])

    def allowed(start):
        return [
            text for text, fits in zip(texts, token_filter.allowed(Constraint((start,))), strict=True) if fits
        ]

    assert allowed("\n" + 8 * " ") == ["\n       ", "\n        "]
    assert allowed("\n" + 20 * " ") == ["\n        "]
    assert allowed(" ") == [" ", " x"]


def test_a_suggestion_of_nothing_but_spaces_ends_soon():
    suggestion = Suggestion(Code("if a:\n    ", "\n"), 0.5)
    fed = next(count for count in range(1, 64) if suggestion.feed(" ", 1.0) or suggestion.is_over)
    assert (fed, suggestion.finish(False)) == (9, "")
