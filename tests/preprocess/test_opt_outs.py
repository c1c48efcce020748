"""An opt-out finds a checkout by its origin, holds for later updates, and is told to whoever trains on."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetune.files import sha256_of
from tests import tiny


def clone(folder, address, first):
    tiny.git(folder, "init", "--quiet")
    tiny.git(folder, "remote", "add", "origin", address)
    tiny.write_tree({f"m{number}.py": tiny.program(number) for number in range(first, first + 3)}, folder)


def repos(folder):
    return {row["repo"] for row in tiny.Folder(folder).kept}


@pytest.mark.parametrize(
    "address",
    [
        "https://me:hunter2x9@example.com/Owner/tool.git",
        "git@example.com:owner/tool",
        "ssh://git@example.com:22/owner/tool/",
    ],
)
def test_a_clone_is_known_by_its_origin_and_names_that_match_nothing_are_told(codetune, attempt, address):
    clone("all/renamed", address, 0)
    clone("all/other", "https://example.com/team/other", 3)
    Path("asked.txt").write_text("owner/tool\nnobody/nothing\n")
    told = attempt("all", "--without", "asked.txt", out="without").ok().err
    assert "1 of the 2 names in asked.txt: nobody/nothing." in told
    attempt("all").ok()
    assert "hunter2" not in repr(tiny.Folder("out").ledger)
    assert (
        "names: nobody/nothing."
        in codetune("remove", "out", "--list", "asked.txt", "--out", "removed").ok().err
    )
    assert repos("without") == repos("removed") == {"other"}


def test_an_older_folder_knows_its_origin_from_its_manifest(codetune, prepare):
    clone("renamed", "https://example.com/owner/tool.git", 0)
    clone("other", "https://example.com/team/other", 3)
    folder = prepare("renamed", "--dataset", "other")
    file = folder.path / "documents/00000.parquet"
    ledger = pq.read_table(file)
    column = ledger.schema.field("also_in")
    pq.write_table(
        ledger.set_column(ledger.column_names.index("also_in"), column, pa.nulls(len(ledger), column.type)),
        file,
    )
    folder.manifest["files"]["documents/00000.parquet"] = sha256_of(file)
    (folder.path / "manifest.json").write_text(json.dumps(folder.manifest | {"format_version": 3}))
    codetune("remove", folder, "--repo", "owner/tool", "--out", "removed").ok()
    assert repos("removed") == {"other"}


@pytest.mark.parametrize(
    ("pattern", "gone"),
    [
        ("*_secret.py", ["alice/new_secret.py", "deep/alice/new_secret.py"]),
        ("alice/*.py", ["alice/new_secret.py"]),
        ("shop/alice/*_secret.py", ["alice/new_secret.py"]),
    ],
)
def test_a_removed_pattern_keeps_out_files_that_come_two_updates_later(codetune, prepare, pattern, gone):
    tiny.write_tree({"alice/old_secret.py": tiny.program(0), "app.py": tiny.program(1)}, "shop")
    prepare("shop", "--validation-fraction", 0, out="week1")
    codetune("remove", "week1", "--path", pattern, "--out", "clean").ok()
    assert "alice" not in Path("clean/manifest.json").read_text()
    tiny.write_tree({"cart.py": tiny.program(2)}, "shop")
    prepare("shop", "--previous", "clean", out="week2")
    later = ["alice/new_secret.py", "deep/alice/new_secret.py", "till.py"]
    tiny.write_tree({path: tiny.program(10 + number) for number, path in enumerate(later)}, "shop")
    week3 = prepare("shop", "--previous", "week2", out="week3")
    assert [row["path"] for row in week3.kept] == [path for path in later if path not in gone]


@pytest.mark.slow
def test_training_on_from_a_model_that_learned_removed_documents_says_so(codetune, make_shards, model):
    records = [{"content": tiny.program(n), "repo": f"r{n % 2}", "path": f"{n}.py"} for n in range(16)]
    week1 = make_shards(records[:12])
    codetune("remove", week1, "--repo", "r1", "--out", "clean").ok()
    Path("asked.txt").write_text("r1\n")
    update = ("--previous", week1, "--without", "asked.txt", "--validation-fraction", 0)
    codetune(
        "preprocess", "--dataset", tiny.write_jsonl("all.jsonl", records), *update, "--out", "week2"
    ).ok()

    def is_told(shards, start, out):
        notes = (
            codetune("train", "--shards", shards, "--model", start, "--out", out, "--max-steps", 1).ok().err
        )
        is_on_the_card = "**Removed data.**" in Path(out, "final/README.md").read_text()
        assert ("learned from documents" in notes) == is_on_the_card
        return is_on_the_card

    assert not is_told(week1, model, "first")
    assert not is_told("clean", model, "honoured")
    assert not is_told("week2", "honoured", "still-honoured")
    assert is_told("clean", "first", "second")
    assert is_told("week2", "first", "updated")
    assert is_told(week1, "second", "third")
