from collections import Counter, namedtuple
from pathlib import Path

from tests import tiny

GOOD = tiny.program(0)


def test_each_drop_has_its_reason_and_the_counts_add_up(prepare):
    texts = {
        GOOD: None,
        "x = 1\n" * 50 + f"y = '{'a' * 1000}'\n": "long_line",
        f"y = '{'a' * 120}'\n": "long_mean_line",
        "[[], [], [], [], [], [], a]\n": "low_alphanumeric",
        "# 这是一个只有汉字的注释\n": None,
        " \n": "empty",
        "def broken(:\n": "syntax_error",
    }
    folder = prepare([{"content": text, "path": "a.py"} for text in [*texts, GOOD]], "--spy")
    reasons = [*texts.values(), "duplicate"]
    assert [row["dropped"] for row in folder.ledger] == reasons
    assert folder.dropped == Counter(filter(None, reasons))
    assert folder.manifest["documents"]["read"] == len(reasons)
    assert folder.ledger[-1]["duplicate_of"] == folder.ledger[0]["id"]


def test_thresholds_move_and_filters_turn_off(prepare, attempt):
    texts = [GOOD, f"y = '{'a' * 120}'\n"]
    assert prepare(texts, "--max-mean-line-length", 200).dropped == {}
    assert prepare(texts, "--max-line-length", 100).dropped == {"long_line": 1}
    assert prepare(texts, "--min-alphanumeric", 0.9, "--max-mean-line-length", 200).dropped == {
        "low_alphanumeric": 1
    }
    assert prepare(texts, "--filters", "none").dropped == {}
    attempt(texts, "--filters", "none", "--max-line-length", 5).refused("--max-line-length", code=2)


def test_the_language_comes_from_the_column_then_the_path_then_parsing(prepare):
    records = [
        {"content": "a = True", "lang": "Ruby", "path": "a.py"},
        {"content": "b = True", "lang": None, "path": "b.rb"},
        {"content": "c = True"},
        {"content": "int d = True;"},
    ]
    folder = prepare(records, "--spy")
    assert [row["language"] for row in folder.kept] == ["ruby", "ruby", "python", None]
    assert folder.texts() == ["a = True", "b = True", "c=<true><line_sep>", "int d = True;"]
    assert prepare(records, "--language", "python", "--spy").dropped == {
        "other_language": 2,
        "syntax_error": 1,
    }
    assert prepare(records, "--language", "ruby").texts() == [record["content"] for record in records]


def test_the_syntax_check_follows_spy_unless_told(prepare):
    records = [{"content": text, "path": "a.py"} for text in (GOOD, "print 'old'\n")]
    assert prepare(records, "--no-spy").dropped == {}
    assert prepare(records, "--no-spy", "--require-syntax").dropped == {"syntax_error": 1}
    assert prepare(records, "--no-require-syntax").texts()[1] == "print 'old'\n"


def test_nothing_left_is_an_error_that_lists_the_reasons(attempt):
    attempt([]).refused("empty")
    attempt([" ", {"content": "def (", "path": "a.py"}], "--spy").refused("empty 1", "syntax_error 1")
    assert not list(Path("out").iterdir())
    attempt([GOOD]).ok()


def test_a_job_that_cannot_fit_on_the_disk_is_refused(attempt, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: namedtuple("Usage", "free")(50_000))
    texts = [tiny.program(number) for number in range(200)]
    attempt(texts).refused("--max-tokens", "50 kB")
    attempt(texts, "--max-tokens", "2k").ok()
