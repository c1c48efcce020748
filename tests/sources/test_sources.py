import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny

TEXTS = [tiny.program(number) for number in range(40)]


def write_tree(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("row_group_size", [3, 1000])
def test_parquet_is_read_in_order_however_it_is_grouped(prepare, small_units, monkeypatch, row_group_size):
    monkeypatch.setattr("codetune.sources.formats.parquet._LARGEST_GROUP", 8192)
    pq.write_table(pa.table({"content": TEXTS}), "a.parquet", row_group_size=row_group_size)
    folder = prepare("a.parquet", "--no-spy")
    assert folder.texts() == TEXTS
    assert [row["location"] for row in folder.ledger] == [f"a.parquet:{n}" for n in range(1, 41)]


def test_globs_folders_and_several_sources_of_records(prepare, small_units):
    Path("data").mkdir()
    tiny.write_jsonl("data/b.jsonl", TEXTS[20:])
    tiny.write_jsonl("data/a.jsonl", TEXTS[:20])
    Path("data/README.md").write_text("About the data.")
    assert prepare("data/*.jsonl", "--no-spy").texts() == TEXTS
    assert prepare("data", "--no-spy").texts() == TEXTS
    assert prepare("data/a.jsonl", "--dataset", "data/b.jsonl", "--no-spy").texts() == TEXTS
    assert prepare("data", "--exclude", "a.*", "--no-spy").texts() == TEXTS[20:]


def test_plain_column_names_reach_the_ledger(prepare):
    record = {"content": "int x;\n", "repo": "a/b", "path": "x.py", "license": "MIT", "language": "C"}
    (row,) = prepare([record]).kept
    assert [row[key] for key in ("repo", "path", "licenses", "language")] == ["a/b", "x.py", ["MIT"], "c"]


def test_a_missing_or_ambiguous_text_column_is_explained(attempt, prepare):
    attempt([{"body": "x = 1", "id": 1}]).refused("corpus.jsonl", "body, id", "--text-column")
    attempt([{"text": "Add.", "code": "x = 1"}]).refused("code or text", "--text-column")
    attempt([{"blob_id": "a"}]).refused("the-stack-v2")
    attempt([{"content": "a"}], "--text-column", "body").refused("'body'", "content")
    assert prepare([{"body": "x = 1"}], "--text-column", "body", "--no-spy").texts() == ["x = 1"]


def test_a_checkout_is_read_as_git_shows_it(prepare):
    write_tree(
        {
            "project/.gitignore": "build/\n*.sh\n!keep.sh\n",
            "project/.env": "KEY=1",
            "project/a.py": "a = 1\n",
            "project/keep.sh": "kept\n",
            "project/other.sh": "ignored\n",
            "project/build/b.py": "b = 1\n",
            "project/env/pyvenv.cfg": "",
            "project/env/c.py": "c = 1\n",
            "project/logo.png": b"\x89PNG\0\0",
            "project/src/.gitignore": "/generated.py\n",
            "project/src/generated.py": "d = 1\n",
            "project/src/deep/generated.py": "e = 1\n",
            "project/src/x.sh": "ignored\n",
            "outside.py": "f = 1\n",
        }
    )
    tiny.git("project", "init", "--quiet")
    Path("project/link.py").symlink_to(Path("outside.py").absolute())
    for _ in range(2):  # The second run must not read the first one's output.
        folder = prepare("project", out="project/shards")
        assert [row["path"] for row in folder.kept] == ["a.py", "keep.sh", "src/deep/generated.py"]
        assert folder.dropped == {"binary": 1, "link": 1}
        assert {row["repo"] for row in folder.ledger} == {"project"}
    assert [row["location"] for row in prepare("project/src").ledger] == ["deep/generated.py"]
    assert [row["location"] for row in prepare("project", "--data-dir", "src").ledger] == [
        "deep/generated.py"
    ]
    assert [row["path"] for row in prepare("project", "--include", "*.py", "--exclude", "src/").kept] == [
        "a.py"
    ]


def test_a_folder_of_checkouts_names_each_repository(prepare):
    write_tree({"all/one/a.py": "a = 1\n", "all/two/s/b.py": "b = 1\n"})
    for name in ("one", "two"):
        tiny.git(f"all/{name}", "init", "--quiet")
    assert [(row["repo"], row["path"]) for row in prepare("all").kept] == [("one", "a.py"), ("two", "s/b.py")]


def test_a_folder_of_mostly_data_with_some_code_is_ambiguous(attempt):
    write_tree({"data/load.py": "x = 1\n", "data/a.jsonl": json.dumps({"content": TEXTS[0]})})
    attempt("data").refused("a.jsonl", "load.py", "--include")


def test_a_file_name_that_is_not_utf8_is_kept(prepare):
    write_tree({os.fsdecode(b"code/caf\xe9.py"): "a = 1\n"})
    assert [row["path"] for row in prepare("code").kept] == ["caf\\xe9.py"]


def test_only_starcoderdatas_metadata_line_is_removed(prepare):
    kept = ["<?php\necho 'hello';\n", "<!DOCTYPE html>\n<p>hello</p>\n"]
    marked = ["<reponame>a<filename>b\nx = 1\n", "<gh_stars>1-10\ny = '<filename>'\n"]
    folder = prepare(kept + marked, "--no-spy")
    assert folder.texts() == [*kept, "x = 1\n", "y = '<filename>'\n"]
    assert folder.changed == {"metadata_line_removed": 2}


def test_wrong_paths_and_broken_files_are_named(attempt):
    attempt("data/missing.jsonl").refused("data/missing.jsonl", "Check the path")
    attempt("*.parquet").refused("*.parquet", "no files")
    Path("a.parquet").write_text("not parquet")
    attempt("a.parquet").refused("a.parquet", "cannot be read")


def test_options_that_a_source_cannot_use_are_errors(attempt):
    for flags in (["--revision", "main"], ["--split", "test"], ["--subset", "a"], ["--data-dir", "a"]):
        attempt(TEXTS, *flags).refused(flags[0], "no effect", code=2)
    pq.write_table(pa.table({"content": TEXTS}), "a.parquet")
    attempt("a.parquet", "--encoding", "cp1252").refused("--encoding", "no effect", code=2)
    attempt("a.parquet", "--filters", "none", "--max-line-length", 500).refused("no effect", code=2)
    for flag in ("--spy", "--spy-check", "--require-syntax"):
        attempt("a.parquet", "--language", "java", flag).refused(flag, "only on Python", code=2)


def test_another_language_gets_no_spy_and_a_misspelled_one_a_warning(attempt, prepare):
    folder = prepare(["class A { int size; }\n"], "--language", "java", "--fim-rate", 1)
    assert "<def_stmt>" not in folder.manifest["tokenizer"]["added_tokens"]
    assert "spelling" in attempt(TEXTS, "--language", "pyhton", "--overwrite").ok().err


def test_exclude_also_drops_records_by_their_path(prepare):
    records = [{"content": f"x = {n}\n", "path": path} for n, path in enumerate(["a.py", "src/tests/b.py"])]
    assert prepare(records, "--exclude", "tests/").dropped == {"excluded": 1}


def test_require_syntax_drops_what_does_not_parse_and_has_no_language(prepare):
    assert prepare(["x = 1\n", "def (:"]).dropped == {}
    assert prepare(["x = 1\n", "def (:"], "--require-syntax").dropped == {"syntax_error": 1}


def test_a_validation_file_is_read_whole_whatever_chooses_the_training_files(attempt, prepare):
    write_tree({"project/src/a.py": "a = 1\n", "project/b.py": "b = 1\n"})
    flags = ("--data-dir", "src", "--include", "*.py", "--validation-dataset", "held.jsonl")
    tiny.write_jsonl("held.jsonl", ["c = 1\n"])
    assert prepare("project", "--no-repo-context", *flags).texts() == ["c = 1\n", "a = 1\n"]
    tiny.write_jsonl("held.jsonl", [" "])
    attempt("project", *flags, "--overwrite").refused("held.jsonl", "dropped")
