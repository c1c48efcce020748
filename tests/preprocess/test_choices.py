"""What `preprocess` chooses when no flag does."""

import json
import shutil
from pathlib import Path

import pytest

from codetune.preprocess import PreprocessSettings, forecast
from tests import tiny

RELEASED = Path(__file__).parents[1] / "released"
TEXTS = [tiny.program(number) for number in range(30)]
FILES = {f"src/pkg{number // 10}/m{number}.py": text for number, text in enumerate(TEXTS)}
PAIRS = [{"prompt": f"Give {number}.", "completion": str(number)} for number in range(30)]
CHOSEN = ("fim_rate", "spy", "repo_context", "hold_out_by")


@pytest.fixture(scope="module")
def fim_tokenizer(tmp_path_factory):
    special = (tiny.EOS, "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")
    return tiny.save_tokenizer(tmp_path_factory.mktemp("fim"), tiny.byte_level(special))


def chosen(folder):
    return tuple(folder.manifest["settings"][name] for name in CHOSEN)


def held_out(folder):
    return [row for row in folder.kept if row["split"] == "validation"]


def held_out_share(folder):
    tokens = {name: split["tokens"] for name, split in folder.manifest["splits"].items()}
    return tokens["validation"] / sum(tokens.values())


def test_a_folder_of_code_gets_repository_context_and_a_split_by_file(attempt, codetune):
    tiny.write_tree(FILES)
    told = attempt("src").ok().err
    folder = tiny.Folder("out")
    assert chosen(folder) == (0, False, True, "file")
    assert folder.manifest["choices"].keys() == {*CHOSEN, "validation_files"}
    dry_run, inspected = attempt("src", "--dry-run").ok().out, codetune("inspect", "out").ok().out
    for line in folder.manifest["choices"].values():
        assert "because" in line and " --" in line
        assert all(line in output for output in (told, dry_run, inspected))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), (0.5, False, True, "file")),
        (("--spy",), (0, True, True, "file")),
        (("--spy-check",), (0, True, True, "file")),
        (("--fim-rate", 0, "--no-repo-context", "--hold-out-by", "text"), (0, False, False, "text")),
        (("--packing", "concat"), (0, False, False, "file")),
        (("--control-tokens", "keep"), (0, False, False, "file")),
        (("--seq-length", 32), (0.5, False, False, "file")),
    ],
)
def test_a_model_with_fim_keeps_it_unless_a_flag_rules_it_out(prepare, fim_tokenizer, flags, expected):
    tiny.write_tree(FILES)
    folder = prepare("src", "--tokenizer", fim_tokenizer, *flags)
    assert chosen(folder) == expected
    assert ("fim" in folder.changed, "spy" in folder.changed) == (expected[0] > 0, expected[1])


def test_conversations_get_neither_fim_nor_spy(prepare, fim_tokenizer):
    folder = prepare(PAIRS, "--tokenizer", fim_tokenizer)
    assert chosen(folder) == (0, False, False, "text")
    assert 0 < held_out_share(folder) <= 0.1


def test_records_that_all_have_one_path_are_split_by_text(prepare):
    folder = prepare([{"content": text, "filename": "main.py"} for text in TEXTS])
    assert chosen(folder) == (0, False, False, "text")
    assert held_out(folder)


def test_a_model_that_reads_spy_gets_spy(prepare):
    assert chosen(prepare(TEXTS, "--model", RELEASED / "run"))[:2] == (0, True)


@pytest.mark.parametrize(
    ("settings", "extension", "is_on"),
    [
        ({}, "py", True),
        ({}, "go", False),
        ({"max_tokens": 1000}, "py", False),
        ({"sample": 0.1}, "py", False),
        ({"limit": 5}, "py", False),
    ],
)
def test_spy_is_on_where_enough_python_will_be_trained(monkeypatch, tokenizer, settings, extension, is_on):
    monkeypatch.setattr("codetune.preprocess.resolve.SPY_FROM_TOKENS", 2000)
    tiny.write_jsonl(
        "a.jsonl", [{"content": text, "path": f"{n}.{extension}"} for n, text in enumerate(TEXTS)]
    )
    expected = forecast(PreprocessSettings(dataset="a.jsonl", out="out", model=str(tokenizer), **settings))
    assert expected.choices["spy"].startswith("SPy is on") == is_on


def test_the_summary_says_what_spy_would_save(attempt, prepare):
    whole = ("--validation-fraction", 0)
    summary = attempt(TEXTS, *whole).ok().out
    plain, spy = (
        folder.manifest["splits"]["train"]["tokens"] - len(TEXTS)  # Without each file's EOS.
        for folder in (tiny.Folder("out"), prepare(TEXTS, "--spy", *whole, out="spy"))
    )
    assert f"--spy would save about {1 - spy / plain:.1%}" in summary


def test_a_rerun_and_an_update_keep_the_choices_when_the_rules_change(attempt, prepare, monkeypatch):
    first = prepare(TEXTS)
    monkeypatch.setattr("codetune.preprocess.resolve.SPY_FROM_TOKENS", 1)
    attempt(TEXTS).ok()
    assert tiny.Folder("out").manifest == first.manifest
    assert chosen(prepare([tiny.program(99)], "--previous", "out", out="next")) == chosen(first)
    assert prepare(TEXTS).manifest["settings"]["spy"]  # --overwrite starts again.


def test_a_flag_that_is_left_out_of_a_rerun_is_a_change(attempt):
    attempt(TEXTS, "--spy").ok()
    attempt(TEXTS).refused("made with --spy, and now has --no-spy")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("count", [9, 40, 400])
def test_a_small_corpus_holds_out_real_code_within_a_tenth(prepare, count, seed):
    files = {f"src/m{number}.py": tiny.program(number) for number in range(count)}
    others = {
        "src/index.rst": "A page.\n" * 40,
        "src/notes.txt": "Some words.\n" * 40,
        "src/__init__.py": "x = 1\n",
    }
    tiny.write_tree(files | others | {"src/huge.py": tiny.program(0, count)})
    folder = prepare("src", "--seed", seed, "--no-repo-context")
    assert {f"src/{row['path']}" for row in held_out(folder)} <= files.keys() - {"src/huge.py"}
    assert 0 < held_out_share(folder) <= 0.1
    if count == 400:
        assert len(held_out(folder)) == 10


@pytest.mark.slow
def test_a_large_corpus_holds_out_its_share(prepare):
    texts = [f"value = {number}\n" for number in range(5000)]
    by_share = prepare(texts, "--validation-fraction", 0.005, out="share")
    assert prepare(texts).manifest["fingerprint"] == by_share.manifest["fingerprint"]


@pytest.mark.parametrize("seed", range(3))
def test_copies_under_other_names_stay_in_one_split(prepare, seed):
    records = [{"content": text, "path": f"{copy}/{n}.py"} for copy in "abc" for n, text in enumerate(TEXTS)]
    folder = prepare(records, "--dedup", "none", "--seed", seed)
    trained = {row["content_hash"] for row in folder.kept if row["split"] == "train"}
    assert held_out(folder) and trained.isdisjoint(row["content_hash"] for row in held_out(folder))


def test_inspect_lists_what_was_dropped_or_held_out(prepare, codetune):
    tiny.write_tree(FILES | {"src/go.sum": "a v1 h1:x=\n", "src/min.js": "a=1;" * 400})
    folder = prepare("src")
    expected = {"go.sum": "lock_file", "min.js": "long_line"} | {
        row["path"]: "held out" for row in held_out(folder)
    }
    lines = codetune("inspect", "out", "--files", "--json").ok().out.splitlines()
    assert {record["path"]: record["reason"] for record in map(json.loads, lines)} == expected
    shown = " ".join(codetune("inspect", "out").ok().out.split())
    assert all(f"{reason} {path}" in shown for path, reason in expected.items())


@pytest.mark.parametrize(
    ("path", "text", "is_kept"),
    [
        ("a.ts", "/**\n * " + "See the guide for more. " * 60 + "\n */\nexport class A {\n}\n", True),
        ("a.ts", "/**\n * @see https://example.com/?q=" + "Ab3" * 500 + "\n */\nexport class A {\n}\n", True),
        ("a.py", 'class A:\n    """\n    ' + "See the guide for more. " * 60 + '\n    """\n', True),
        ("a.js", "/*! v1 */ " + "a=b+c;" * 300 + "\nf();\ng();\n", False),
        ("a.js", "f();\ng();\n//# sourceMappingURL=data:" + "QUJD" * 400 + "\n", False),
        ("a.py", "import os\nimport re\nx = [" + "100, " * 300 + "]\n", False),
    ],
    ids=["sentences", "link", "docstring", "minified", "source map", "data"],
)
def test_a_long_comment_does_not_drop_its_file(prepare, path, text, is_kept):
    folder = prepare([{"content": text, "path": path}, TEXTS[0]])
    assert folder.ledger[0]["dropped"] == (None if is_kept else "long_line")


def test_a_budget_names_the_folders_that_it_left_unread(attempt):
    tiny.write_tree(FILES)
    assert "with all of pkg1/, pkg2/." in attempt("src", "--max-tokens", 700).ok().err
    assert "Left unread" in attempt("src", "--max-tokens", 700, "--dry-run").ok().out
    assert "Warning" not in attempt("src", "--max-tokens", "1M", "--overwrite").ok().err


@pytest.mark.slow
def test_our_folders_in_a_checkout_are_neither_in_git_nor_a_source(codetune, model, attempt, monkeypatch):
    license_text = "MIT License\n\nPermission is hereby granted.\n"
    tiny.write_tree(FILES | {"LICENSE": license_text}, "project")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        tiny.git("project", *command)
    tiny.git("project", "remote", "add", "origin", "https://me:hidden@example.com/team/project.git")
    monkeypatch.chdir("project")
    preprocess = ("preprocess", "--dataset", ".", "--model", model, "--seq-length", 128)
    codetune(*preprocess, "--out", "shards").ok()
    codetune("train", "--shards", "shards", "--max-steps", 1).ok()
    codetune("evaluate", "--benchmark", "completion", "--limit", 1).ok()
    assert tiny.git(".", "status", "--porcelain") == ""

    origin = ("https://example.com/team/project.git", tiny.git(".", "rev-parse", "HEAD"), "MIT License")
    for card in ("shards/README.md", "checkpoints/final/README.md"):
        assert all(fact in Path(card).read_text() for fact in origin)
    tiny.git(".", "commit", "--allow-empty", "-qm", "Second")
    codetune(*preprocess, "--out", "shards").ok()

    for name in ("shards", "checkpoints"):  # As an earlier release left them.
        Path(name, ".gitignore").unlink()
    first = tiny.Folder("shards")
    codetune(*preprocess, "--out", "again").ok()
    assert tiny.Folder("again").ledger == first.ledger
    shutil.rmtree("samples")
    attempt("**/*.md").refused("no files")
    attempt("checkpoints").refused("a training run")


def test_a_folder_with_the_users_own_files_is_not_hidden_from_git(attempt):
    tiny.write_tree({"out/notes.txt": "Mine."})
    attempt(TEXTS).ok()
    assert not Path("out/.gitignore").exists()


def test_nine_files_of_one_size_still_hold_one_out(prepare):
    tiny.write_tree({f"src/m{n}.py": tiny.program(n, 2) for n in range(9)})
    assert [row["split"] for row in prepare("src").kept].count("validation") == 1


def test_stored_choices_are_not_shown_for_another_model(attempt, tmp_path):
    special = (tiny.EOS, "<fim_prefix>", "<fim_middle>", "<fim_suffix>")
    other = tiny.save_tokenizer(tmp_path / "other", tiny.byte_level(special))
    texts = list(map(tiny.program, range(5)))
    attempt(texts).ok()
    outcome = attempt(texts, "--model", other, "--dry-run").ok()
    assert "Fill-in-the-middle is on" in outcome.out
    assert "--overwrite" in outcome.err


def test_hold_out_names_the_validation_files(prepare, attempt):
    tiny.write_tree(
        {
            f"src/{folder}/m{n}.py": tiny.program(n + 10 * len(folder))
            for folder in ("a", "bb")
            for n in range(3)
        }
    )
    folder = prepare("src", "--hold-out", "/bb", "--hold-out", "a/m[1].py")
    held_out = {row["path"] for row in folder.kept if row["split"] == "validation"}
    assert held_out == {"a/m1.py", "bb/m0.py", "bb/m1.py", "bb/m2.py"}
    attempt("src", "--hold-out", "/b", out="none").refused("--hold-out matches no file")
