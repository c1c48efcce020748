import csv
import gzip
import io
import json
import os
import re
import tracemalloc
from pathlib import Path

import ijson
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from codetune.sources import datafile
from codetune.sources.formats import json_array
from tests import tiny

TEXTS = [
    f"# Le café déjà vu, où l'été naïf dure: {n}\n" + tiny.program(n) + 'a = "x;y,z\\"]}"\n' for n in range(8)
]
RECORDS = [{"id": number, "content": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
PLAIN = ("--no-spy", "--filters", "none", "--validation-fraction", 0)


def table(delimiter=",", header=("id", "content"), rows=None):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([header, *(rows or map(dict.values, RECORDS))])
    return file.getvalue()


SAVED = {
    "a.ndjson": LINES.encode(),
    "bom.JSONL": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()[:99]) + gzip.compress(LINES.encode()[99:]),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv": table().encode(),
    "a.csv.gz": gzip.compress(table().encode("utf-16")),
    "a.tsv": table("\t").encode("utf-16"),
    "excel.CSV": ("Export of our files;\r\n;\r\n" + table(";", (" ID", "Source Code ")) + ";\r\n").encode(
        "utf-8-sig"
    ),
    "titled.csv": ("Code,\n" + table()).encode(),
    "spaced.csv": table("|").replace("|", ", ").encode(),
    "one column.csv": table(header=["code"], rows=[[text] for text in TEXTS]).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_text(prepare, small_units, monkeypatch, name):
    monkeypatch.setattr(json_array, "_BLOCK", 7)
    Path(name).write_bytes(SAVED[name])
    folder = prepare(name, *PLAIN, "--workers", 1)
    assert (folder.texts(), folder.dropped) == (TEXTS, {})


def test_the_summary_names_the_encoding(attempt):
    Path("a.csv").write_bytes(table().encode("cp1252"))
    assert "Read as cp1252" in attempt("a.csv", "--encoding", "cp1252").ok().out
    attempt("a.csv", "--encoding", "klingon").refused("--encoding", code=2)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.js"])
@pytest.mark.parametrize(("encoding", "words"), [("cp1250", "Příliš žluťoučký kůň"), ("gb18030", "计算总和")])
def test_a_code_page_is_never_guessed(attempt, prepare, name, encoding, words):
    line = f"x = 1 // {words}"
    content = {"a.csv": f"content\n{line}", "a.jsonl": f'{{"content": "{line}"}}', "a.js": line}[name]
    Path(name).write_bytes(content.encode(encoding))
    attempt(name).refused("--encoding")
    assert prepare(name, *PLAIN, "--encoding", encoding).texts() == [line]


def test_a_checkout_drops_a_file_that_is_not_unicode_and_says_why(attempt):
    tiny.write_tree({"tree/a.js": "x = 'kůň'", "tree/b.js": "y = 'kůň'".encode("cp1250")})
    assert re.search(r"undecodable: 1, first at b.js.*--encoding", attempt("tree").ok().err)
    assert [row["path"] for row in tiny.Folder("out").kept] == ["a.js"]


@pytest.mark.parametrize(
    "rows", ['1\t"a = 1\n2\tb = 2"\n3\tc = 3\n', '1\t"a, b"\n2\t"use strict"\n3\tc = 3\n']
)
def test_joined_rows_whose_quotes_could_be_a_librarys_are_refused(attempt, rows):
    Path("a.tsv").write_text(f"id\tcontent\n{rows}")
    attempt("a.tsv").refused("a.tsv is ambiguous")


def test_a_stray_byte_in_utf8_costs_one_record_once_the_encoding_is_named(attempt, prepare):
    Path("a.jsonl").write_bytes(b'{"content": "\xff"}\n' + LINES.encode())
    attempt("a.jsonl").refused("a.jsonl:1", "--encoding utf-8")
    folder = prepare("a.jsonl", *PLAIN, "--encoding", "utf-8")
    assert (folder.texts(), folder.dropped) == (TEXTS, {"undecodable": 1})


def test_arrow_files_and_saved_datasets(prepare, attempt):
    import datasets

    pyarrow.feather.write_feather(pa.Table.from_pylist(RECORDS), "a.arrow", chunksize=3)
    assert prepare("a.arrow", *PLAIN).texts() == TEXTS
    splits = {
        "train": datasets.Dataset.from_list(RECORDS[:5]),
        "test": datasets.Dataset.from_list(RECORDS[5:]),
    }
    datasets.DatasetDict(splits).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda record: {"content": "cached"})
    assert prepare("saved", *PLAIN).texts() == TEXTS[:5]
    assert (
        prepare("saved", *PLAIN, "--split", "test").texts()
        == prepare("saved/test", *PLAIN).texts()
        == TEXTS[5:]
    )
    attempt("saved", "--split", "dev").refused("train, test")


def test_a_notebook_gives_its_code_cells(prepare):
    cells = [
        ("markdown", "# Title"),
        ("code", ["%matplotlib inline\n", "x = 1"]),
        ("code", "%%bash\nls"),
        ("code", "if x:\n  !ls"),
    ]
    notebook = {
        "cells": [{"cell_type": kind, "source": source, "outputs": ["7" * 400_000]} for kind, source in cells]
    }
    Path("a.ipynb").write_text(json.dumps(notebook))
    Path("b.ipynb").write_text("{")
    folder = prepare("*.ipynb", *PLAIN, "--require-syntax")
    assert folder.texts() == ["# %matplotlib inline\nx = 1\n\n# %%bash\n# ls\n\nif x:\n  pass  # !ls\n"]
    assert (folder.changed, folder.dropped) == ({"notebook_code_cells": 1}, {"bad_record": 1})


def test_unused_fields_may_change_type_or_appear_late(prepare, small_units):
    records = [{"content": f"x = {n}", "meta": n if n < 300 else {"a": [n]}} for n in range(400)]
    assert (
        len(prepare([*records, {"content": "y", "late": float("nan")}], *PLAIN, "--workers", 1).kept) == 401
    )


def test_csv_cells_are_exact_strings(prepare):
    cells = ["null", "NA", "007", '"a", b\r\n' * 25_000]
    Path("a.csv").write_text(table(rows=list(enumerate(cells))), newline="")
    assert prepare("a.csv", *PLAIN).texts() == cells


def test_odd_line_separators_stay_inside_their_document(prepare):
    text = "s = 'a\u2028b\x85c'\n\x0c\nx = 1\n"
    Path("a.jsonl").write_text(json.dumps({"content": text}, ensure_ascii=False), encoding="utf-8")
    Path("a.py").write_text(text, encoding="utf-8")
    assert prepare("a.jsonl", *PLAIN).texts() == prepare("a.py", *PLAIN).texts() == [text]


@pytest.mark.parametrize(
    ("name", "content", "bad"),
    [
        (
            "a.jsonl",
            '{"code": "a"}\n{"code": "\\ud800"}\n{"code": null}\n{"code": \n{"code": "b"}',
            [2, 3, 4],
        ),
        (
            "a.json",
            '[{"code": "a"},\n{"code": "\\ud800"},\nnull,\n{"code": oops},\n{"code": "b"}]',
            [2, 3, 4],
        ),
        ("a.csv", 'id,code\n1,a\n2,f(x, y)\n3,"x"y\n4\n5,b', [3, 4, 5]),
        ("b.jsonl", '{"code": "a"}\n{"code": "c", "x": ' + "[" * 9999 + "]" * 9999 + '}\n{"code": "b"}', [2]),
    ],
    ids=["lines", "array", "csv", "nesting"],
)
def test_a_bad_record_is_counted_with_its_line_and_the_others_stay(attempt, name, content, bad):
    Path(name).write_text(content)
    assert f"{name}:{bad[0]}" in attempt(name, *PLAIN).ok().err
    folder = tiny.Folder("out")
    assert folder.texts() == ["a", "b"]
    assert [row["location"] for row in folder.ledger if row["dropped"]] == [f"{name}:{line}" for line in bad]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", b'[{"code": "a"},\n{"code": "b', "line 2"),
        ("a.jsonl", b'[{"code": "a"}]\n[{"code": "b"}]', "one array"),
        ("a.csv", b'id,code\n1,"a\nb\n2,"c\nd"\n', "line 2"),
        ("a.csv", b"code,id,code\na,1,b\n", "two columns"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-40], "cannot be read"),
    ],
    ids=["cut", "two arrays", "open quote", "same name", "cut gzip"],
)
def test_a_file_whose_records_cannot_be_told_apart_is_refused(attempt, name, content, words):
    Path(name).write_bytes(content)
    attempt(name).refused(name, words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ['{"code": "a"}\n{"code": "%s"}\n{"code": "b"}', '[{"code": "a"}, {"code": "%s"}, {"code": "b"}]']
)
def test_a_huge_line_is_dropped_without_being_held(prepare, form):
    Path("a.jsonl").write_text(form % ("x" * 80_000_000))
    tracemalloc.start()
    folder = prepare("a.jsonl", *PLAIN, "--workers", 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (folder.texts(), folder.dropped) == (["a", "b"], {"too_large": 1})
    assert peak < 70_000_000


def test_a_file_that_expands_without_bounds_is_refused(attempt, monkeypatch):
    monkeypatch.setattr(datafile, "EXPANSION_ALLOWANCE", 1_000_000)
    Path("a.jsonl.zst").write_bytes(pa.compress(LINES.encode() + b" " * 90_000_000, "zstd", asbytes=True))
    pq.write_table(pa.table({"code": ["x" * 20_000_000]}), "a.parquet", compression="zstd")
    for name in ("a.jsonl.zst", "a.parquet"):
        attempt(name).refused(name, "200 times")


def test_source_files_are_read_as_python_reads_them(prepare):
    files = {
        "a.py": (b"x = 1", "x = 1"),
        "b.py": (b"if x:\r  y\r", "if x:\n  y\n"),
        "c.py": (b"\xef\xbb\xbf#!/usr/bin/env python\nz\n", "#!/usr/bin/env python\nz\n"),
        "d.py": (b"# coding: latin-1\ns = '\xe9\x80'\n", "# coding: latin-1\ns = 'é\x80'\n"),
        "e.PY": (TEXTS[0].encode("utf-16"), TEXTS[0]),
        "f.py": (TEXTS[1].encode("cp1252"), TEXTS[1]),
        "g.py": ("\ufeffbig = 1\n".encode("utf-32-be"), "big = 1\n"),
        "h.py": ("\ufefflittle = 1\n".encode("utf-32-le"), "little = 1\n"),
    }
    Path("tree").mkdir()
    for name, (content, _) in files.items():
        Path("tree", name).write_bytes(content)
    folder = prepare("tree", *PLAIN, "--require-syntax", "--no-repo-context", "--encoding", "cp1252")
    assert folder.texts() == [text for _, text in files.values()]
    assert folder.changed["read_as_cp1252"] == 1


def test_a_downloaded_datasets_test_split_is_not_trained_on(prepare):
    Path("data").mkdir()
    for name in ("train-00000", "validation", "test"):
        tiny.write_jsonl(f"data/{name}.jsonl", [name])
    assert prepare("data", *PLAIN).texts() == ["train-00000"]
    assert prepare("data", *PLAIN, "--split", "test").texts() == ["test"]
    assert len(prepare("data", *PLAIN, "--split", "all").kept) == 3
    assert (
        prepare("data/*.jsonl", *PLAIN).texts()
        == prepare("data", *PLAIN, "--include", "*.jsonl").texts()
        == ["train-00000"]
    )
    both = prepare("data", "--no-spy", "--validation-dataset", "data")
    assert [(row["split"], row["location"]) for row in both.kept] == [
        ("validation", "validation.jsonl:1"),
        ("train", "train-00000.jsonl:1"),
    ]


def test_only_a_notebooks_real_commands_become_comments(prepare):
    python = 'print("%s"\n  % 3)\nsql = """a\n  != 2"""\n'
    Path("a.ipynb").write_text(
        json.dumps({"cells": [{"cell_type": "code", "source": "!pip install \\\n it's\n" + python}]})
    )
    assert prepare("a.ipynb", *PLAIN).texts() == ["# !pip install \\\n#  it's\n" + python]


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


def test_a_path_that_is_not_utf8_is_named(attempt):
    attempt(TEXTS[:3], out=os.fsdecode(b"caf\xe9")).refused(r"caf\xe9", "Rename")


def test_an_array_keeps_the_records_after_a_bad_one_where_ijson_loses_them(prepare):
    content = b'[{"code": "a = 1"}, {"code": oops}, {"code": "b = 2", "score": NaN}]'
    Path("a.json").write_bytes(content)
    assert prepare("a.json", *PLAIN).texts() == ["a = 1", "b = 2"]
    with pytest.raises(ijson.JSONError):
        list(ijson.items(content, "item"))
