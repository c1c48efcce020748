"""A few trials of the fault harness, and the faults that were reported, each by itself."""

import ast
import json
import os
import sys
from pathlib import Path

import pandas as pd
import pytest

from codetune import spy
from codetune.network import redact_url
from codetune.preprocess.execution import scheduling
from codetune.preprocess.phases import ledger
from codetune.redaction import redact
from tests import tiny
from tests.conftest import run_process

pytestmark = pytest.mark.slow

TEXTS = [tiny.program(number) for number in range(60)]


def test_seeded_kills_failed_writes_and_damage_change_no_byte():
    harness, root = (sys.executable, "-m", "tests.faults"), {"PYTHONPATH": str(Path(__file__).parents[1])}
    assert sum(json.loads(run_process(20, command=harness, env=root).ok().out).values()) == 20


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "src"])
def test_a_source_that_changes_during_the_run_stops_it(attempt, monkeypatch, small_units, name):
    def save(texts):
        table = pd.DataFrame({"content": texts})
        (
            table.to_json("a.jsonl", orient="records", lines=True),
            table.to_csv("a.csv"),
            table.to_parquet("a.parquet"),
        )
        Path("src").mkdir(exist_ok=True)
        Path("src/a.py").write_text("".join(texts))

    save(TEXTS)
    with monkeypatch.context() as patch:
        planner = scheduling.Planner
        patch.setattr(scheduling, "Planner", lambda settings: save(TEXTS[:3]) or planner(settings))
        attempt(name, "--workers", 1).refused("changed while", "--overwrite")
    attempt(name, "--overwrite").ok()


@pytest.mark.parametrize(
    "pattern", ["units/*.tokens", "units/*.mask", "units/*.records", "packed/*", "staged/*/*"]
)
@pytest.mark.parametrize("harm", ["zero", "cut", "delete"])
def test_damaged_unfinished_work_is_done_again(attempt, prepare, monkeypatch, small_units, pattern, harm):
    records, flags = (
        [{"prompt": "Write.", "response": text} for text in TEXTS],
        ("--workers", 1, "--shard-size", 4096),
    )
    expected = prepare(records, *flags, out="whole").files()
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "write_ledger", lambda *_: sys.exit(9))
        assert attempt("corpus.jsonl", *flags).code == 9
    for path in [
        *Path("out").glob(f".codetune/*/{pattern}"),
        max(Path("out").glob(".codetune/*/staged/train/*")),
    ]:
        size = path.exists() and path.stat().st_size
        path.write_bytes(bytes(size) if harm == "zero" else path.read_bytes()[: size // 2] if size else b"")
        if harm == "delete":
            path.unlink()
    attempt("corpus.jsonl", *flags).ok()
    assert tiny.Folder("out").files() == expected


@pytest.mark.parametrize(
    ("spied", "place", "value"),
    [
        (True, "settings.spy", False),
        (False, "settings.spy", True),
        (True, "splits.validation.source_bytes", 1),
        (True, "documents.changed", {}),
        (True, "settings.packing", "none"),
    ],
)
def test_a_manifest_that_its_ledger_contradicts_is_refused(codetune, make_shards, spied, place, value):
    folder = make_shards(TEXTS[:9], spy=spied)
    *outer, last = place.split(".")
    inner = folder.manifest
    for key in outer:
        inner = inner[key]
    inner[last] = value
    (folder.path / "manifest.json").write_text(json.dumps(folder.manifest))
    outcome = codetune("verify", folder)
    assert (outcome.code, place in outcome.out) == (1, True)
    codetune("train", "--shards", folder).refused(place)


def test_an_edited_card_is_a_warning(codetune, own_shards):
    (own_shards / "README.md").write_text("Our notes")
    assert "has been edited" in codetune("verify", own_shards).ok().err


def test_a_removal_that_was_cut_off_finishes_and_another_is_refused(codetune, shards):
    first, second = (
        ("remove", shards, "--hash", row["content_hash"], "--out", "out") for row in shards.kept[:2]
    )
    codetune(*first).ok()
    expected = tiny.Folder("out").files()
    codetune(*second).refused("--overwrite")
    codetune(*first).ok()
    assert tiny.Folder("out").files() == expected


CELLS = ['"""Adds."""', 'print("a")', '"quoted"', "plain"]


def answers(folder):
    return [text.rpartition("assistant\n")[2].partition("<|im_end|>")[0] for text in folder.texts()]


def test_a_tsv_keeps_its_quotes_however_it_was_written(prepare, attempt):
    Path("joined.tsv").write_text("prompt\tresponse\n" + "".join(f"Do.\t{cell}\n" for cell in CELLS))
    pd.DataFrame({"prompt": "Do.", "response": CELLS}).to_csv("pandas.tsv", sep="\t", index=False)
    for name in ("joined.tsv", "pandas.tsv"):
        assert answers(prepare(name)) == CELLS
    Path("either.tsv").write_text(f"prompt\tresponse\nDo.\t{CELLS[0]}\n")
    attempt("either.tsv", "--overwrite").refused("ambiguous", "JSON Lines")
    assert answers(prepare(Path("either.tsv").rename("either.csv"))) == ['"Adds."']
    Path("excel.tsv").write_text('prompt\tresponse\nDo.\t"add(a, b)"\nDo.\tprint("a")\n')
    assert answers(prepare("excel.tsv")) == ["add(a, b)", 'print("a")']


def test_python_that_spy_leaves_as_it_is_verifies(prepare, codetune):
    codetune(
        "verify", prepare([{"content": "# Note\n", "path": "a.py"}, {"content": "int a;", "path": "a.c"}])
    ).ok()


@pytest.mark.parametrize(
    ("name", "end", "last"), [("a.jsonl.txt", "\n", ""), ("a.jsonl", "\r", "\n"), ("a.jsonl", "\r", "")]
)
def test_records_are_found_under_an_added_txt_and_between_crs(prepare, small_units, name, end, last):
    Path(name).write_bytes((end.join(json.dumps({"content": text}) for text in TEXTS) + last).encode())
    folder = prepare(name, "--no-spy", "--max-document-bytes", 1000)
    assert folder.texts() == prepare(TEXTS, "--no-spy", "--max-document-bytes", 1000, out="clean").texts()
    assert folder.ledger[-1]["location"] == f"{name}:{len(TEXTS)}"


@pytest.mark.parametrize("name", ["pairs.txt", "pairs.jsonl.bak", "pairs.jsonl.1", "pairs"])
def test_records_under_another_name_are_not_taken_for_code(attempt, name):
    attempt(tiny.write_jsonl(name, [{"prompt": "a", "response": "b"}] * 2)).refused(".jsonl")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_a_table_in_one_object_names_the_cure(attempt, orient, indent):
    pd.DataFrame({"content": TEXTS[:3]}).to_json("a.json", orient=orient, indent=indent)
    attempt("a.json").refused("orient='records'")


@pytest.mark.parametrize("secret", ["#access_token=S3", "?a=S3", ";jsessionid=S3", "#/a=S3/b", "#S3"])
def test_a_url_is_recorded_without_its_credentials(secret):
    assert redact_url(f"https://me:S3@host/a.jsonl{secret}") == "https://host/a.jsonl"
    assert redact_url("s3://team/c#/v;a.jsonl") == "s3://team/c#/v;a.jsonl"


def test_missing_aws_credentials_are_named(attempt, codetune, s3, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "none")
    attempt("s3://team/a.jsonl").refused("aws configure")
    codetune("verify", "s3://team/shards").refused("aws configure")


def test_a_path_that_is_not_utf8_is_named(attempt):
    attempt(TEXTS[:3], out=os.fsdecode(b"caf\xe9")).refused(r"caf\xe9", "Rename")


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
    folder = prepare(['x = t"a" t"b"\n', TEXTS[0]], "--spy-check")
    assert folder.dropped == ({"spy_unchecked": 1} if sys.version_info < (3, 14) else {})


def test_a_token_is_found_after_a_long_run_of_its_openings():
    token = f"eyJ{'a' * 20}.eyJ{'b' * 20}.{'c' * 30}"
    assert redact(f"{'-eyJ' * 200_000} my-{token}").endswith(" my-REDACTED")  # Hours, if it were quadratic.
