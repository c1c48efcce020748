"""The compiled encoder must give the reference's bytes, and leave every refusal to it."""

import itertools
import sysconfig
import tokenize
from pathlib import Path

import pytest

from codetune.spy import encoder
from codetune.spy.grammar import PLACEHOLDERS
from codetune.spy.syntax import is_python
from tests import tiny
from tests.spy import programs, slips

compiled = pytest.importorskip("codetune.spy.compiled", reason="needs a C compiler at install")


def by_reference(text):
    try:
        return encoder.encode_in_python(text)
    except ValueError:
        return None


def check(texts):
    """Return the SPy of those that parse, with None for one that the compiled encoder passes on."""
    results = []
    for text in texts:
        spy, is_surely_valid = compiled.encode(text)  # Whatever the text, it must not crash.
        if is_python(text):
            assert spy in (by_reference(text), None), text
            results.append(spy)
        else:
            assert not is_surely_valid, text
    return results


def test_generated_programs_and_damaged_ones():
    whole = list(map(programs.program, range(600)))
    results = check(
        [*whole, *(programs.damaged(text, seed, programs.SPLINTERS) for seed, text in enumerate(whole))]
    )
    assert len(results) > 400
    assert results.count(None) < 0.1 * len(results)


def vouched_for(texts):
    """Return the texts that the quick check passes, once the full parser and CPython's have agreed."""
    passed = [text for text in texts if compiled.encode(text)[1]]
    for text in passed:
        assert is_python(text), text
        assert slips.is_valid_for_cpython(text), text
    return passed


def test_the_quick_check_passes_no_short_run_of_tokens_that_is_wrong():
    texts = (
        place.replace("~", " ".join(run))
        for place in slips.PLACES
        for length in range(3)
        for run in itertools.product(slips.TOKENS, repeat=length)
    )
    assert len(vouched_for(texts)) > 2000


def test_the_quick_check_passes_everyday_python_and_no_slip_in_it():
    assert vouched_for(slips.EVERYDAY) == slips.EVERYDAY
    texts = (slips.with_slips(text, seed) for text in slips.EVERYDAY for seed in range(1500))
    assert len(vouched_for(texts)) > 2000


@pytest.mark.slow
def test_cpythons_own_library():
    library = Path(sysconfig.get_path("stdlib"))
    files = [*library.glob("*.py"), *library.glob("test/test_[fgpt]*.py")]
    texts = list(map(read, files))
    results = check(texts)
    assert sum(compiled.encode(text)[1] for text in texts) > 0.9 * len(texts)
    assert results.count(None) <= 2
    assert {name for name in PLACEHOLDERS if not any(name in spy for spy in filter(None, results))} <= {
        "<type_stmt>",
        "<except_group_stmt>",
        "<augmatmul>",
        "<import_from_future_stmt>",
    }


def read(file):
    with tokenize.open(file) as stream:
        return stream.read()


@pytest.mark.parametrize(
    "text", ["lazy import a\n", "x = " + "f'{" * 5000, "(" * 10**6, "if a:\n" * 10**5, "a\0b"], ids=len
)
def test_what_it_cannot_encode_is_left_to_the_reference(text):
    assert not compiled.encode(text)[1]
    assert compiled.encode(text)[0] in (None, "<if_stmt>a<block_start><block_end>" * 10**5)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("(", ")"),
        ("a[", "]"),
        ("f(", ")"),
        ("lambda a=", ":1"),
        ("1 if a else ", ""),
        ("[a for ", " in a]"),
        ("f'{", "}'"),
    ],
)
def test_the_quick_check_does_not_follow_deep_nesting(opening, closing):
    assert compiled.encode(f"{opening}a{closing}")[1]
    assert not compiled.encode(f"{opening * 100_000}a{closing * 100_000}")[1]


def test_the_quick_check_passes_nothing_that_is_nested_too_deeply_for_the_full_parser():
    links = [
        "-~",
        "not ~",
        "a ** ~",
        "f(-----~)",
        "await (~)",
        "a or a and not a < a | a ^ a & a << a + a * -(~)",
    ]
    texts = []
    for link, blocks in itertools.product(links, (0, 49, 60)):
        headers = "".join(" " * depth + "if a:\n" for depth in range(blocks))
        expression = "a"
        for _ in range(210):
            expression = link.replace("~", expression)
            texts.append(headers + " " * blocks + expression)
    assert len(vouched_for(texts)) > 300


@pytest.mark.parametrize(
    "text",
    [
        *[
            "f(**a, *b)",
            "f(a, b for b in c)",
            "class A(a for a in b): c",
            "{**a for a in b}",
            "[*a for a in b]",
        ],
        *["def f(a, /, /): a", "def f(a, *b, /): a", "def f(*, **a): a", "@a\nasync with a: a"],
    ],
)
def test_the_quick_check_knows_rules_that_no_single_slip_breaks(text):
    assert not compiled.encode(text)[1]


def test_without_it_the_shards_are_the_same_and_the_summary_says_so(attempt, monkeypatch):
    texts = list(map(tiny.program, range(9)))
    assert "compiler" not in attempt(texts, "--spy", "--workers", 1).ok().out
    monkeypatch.setattr(encoder, "IS_COMPILED", False)
    assert "compiler" in attempt(texts, "--spy", "--workers", 1, out="slow").ok().out
    assert tiny.Folder("slow").manifest["fingerprint"] == tiny.Folder("out").manifest["fingerprint"]
