"""What a record's other columns say of it: its details, its worth, and whether --where wants it."""

import json
from pathlib import Path

import pandas as pd
import pytest

from tests import tiny

CASES = Path(__file__).parents[1] / "cases"


def saved(records, ending):
    table = pd.DataFrame(records)
    if ending == "jsonl":
        return tiny.write_jsonl("a.jsonl", records)
    getattr(table, f"to_{ending}")(f"a.{ending}", index=False)
    return f"a.{ending}"


def reasons(folder):
    return [row["dropped"] for row in folder.ledger]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_datatroves_metadata_is_read(prepare, ending):
    records = list(map(json.loads, (CASES / "nested_metadata.jsonl").read_text().splitlines()))
    folder = prepare(saved(records, ending), "--language", "python", "--license", "mit")
    assert [(row["repo"], row["path"], row["licenses"]) for row in folder.kept] == [
        ("someone/sums", f"times_{number}.py", ["mit"]) for number in (2, 4)
    ]
    assert reasons(prepare(f"a.{ending}", "--where", "metadata.language=Java")) == ["not_selected", None] * 2


def test_the_path_of_a_file_of_records_is_not_a_documents(prepare):
    folder = prepare(CASES / "path_of_the_shard.jsonl")
    assert [(row["path"], row["language"]) for row in folder.kept] == [(None, "python")] * 4
    records = [
        {
            "text": "a = 1\n",
            "metadata": {"file_path": "raw/0.jsonl", "language": "en", "language_score": 0.9},
        },
        {"text": '{"name": "app"}\n', "metadata": {"file_path": "package.json"}},
    ]
    assert [row["language"] for row in prepare(records).kept] == ["python", "json"]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_marks_drop_a_record_unless_where_names_their_column(prepare, ending):
    marks = [{}, {"resolved": False}, {"resolved": None}, {"is_vendor": True}, {"is_generated": True}]
    usual = {"resolved": True, "is_vendor": False, "is_generated": False}
    source = saved(
        [{"content": f"x = {number}\n"} | usual | mark for number, mark in enumerate(marks)], ending
    )
    assert reasons(prepare(source)) == [None, "undesirable", None, "vendored", "generated"]
    assert reasons(prepare(source, "--keep-generated")) == [None, "undesirable", None, "vendored", None]
    assert prepare(source, "--where", "resolved=false").texts() == ["x = 1\n"]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_where_wants_any_value_of_a_column_and_all_columns(prepare, attempt, ending):
    rows = [("web", 5), ("api", 5), ("ops", 5), ("web", None)]
    records = [
        {"content": f"x = {n}\n", "Team": team, "stars": stars} for n, (team, stars) in enumerate(rows)
    ]
    source = saved(records, ending)
    flags = ("--where", "team=web", "--where", "team=api", "--where", "stars=5")
    assert reasons(prepare(source, *flags)) == [None, None, "not_selected", "not_selected"]
    attempt(source, "--where", "teem=web", out="b").refused("'teem'", "Team", "--where")
    attempt(source, "--where", "stars>=5", out="b").refused("COLUMN=VALUE", code=2)


def test_where_is_inherited_by_an_update_and_refused_on_source_files(prepare, attempt):
    records = [{"content": tiny.program(number), "team": "ab"[number % 2]} for number in range(8)]
    prepare(records[:4], "--where", "team=a", out="week1")
    assert prepare(records, "--previous", "week1").dropped["not_selected"] == 4
    tiny.write_tree({"repo/a.py": "a = 1\n"})
    attempt("repo", "--where", "team=a", out="b").refused("--where", "no effect", code=2)


def test_a_tools_result_in_parts_is_its_text(prepare):
    (text,) = prepare(CASES / "tool_call_part.jsonl").texts()
    assert "<|im_start|>tool\nx = 1<|im_end|>" in text


def test_one_column_of_lines_is_not_taken_for_a_cell_of_several(prepare, attempt):
    Path("joined.tsv").write_text('content\n"""Adds.\nMore."""\nx = 1\n')
    attempt("joined.tsv").refused("joined.tsv is ambiguous")
    texts = [tiny.program(0), "a = 1\nb = 2\n"]
    pd.DataFrame({"content": texts}).to_csv("pandas.tsv", sep="\t", index=False)
    assert prepare("pandas.tsv").texts() == texts
    Path("tab.tsv").write_text('content\n"if a:\n\tb = 1\nc = 2"\nd = 3\n')
    assert prepare("tab.tsv").texts() == ["if a:\n\tb = 1\nc = 2", "d = 3"]
