"""A checkout is the code that git lists."""

import shutil
from pathlib import Path

from tests import tiny

CASES = Path(__file__).parents[1] / "cases"


def paths(folder):
    return [row["path"] for row in folder.kept]


def test_every_kind_of_exclusion_holds(prepare):
    tiny.git("repo", "init", "--quiet")
    tiny.write_tree(
        {f"repo/{name}.py": tiny.program(n) for n, name in enumerate(["app", "local", "scratch"])}
    )
    tiny.write_tree({"repo/.git/info/exclude": "local.py\n", "global": "scratch*\n"})
    tiny.git("repo", "config", "core.excludesFile", str(Path("global").absolute()))
    assert [row["path"] for row in prepare("repo").ledger] == ["app.py"]


def test_an_ignored_folder_that_is_named_is_read_even_if_one_of_its_files_is_tracked(prepare):
    tiny.git("repo", "init", "--quiet")
    tiny.write_tree(
        {".gitignore": "corpus/\n", "corpus/README.md": "Notes\n", "corpus/a.py": "a = 1\n"}, "repo"
    )
    tiny.git("repo", "add", "--force", "corpus/README.md")
    assert paths(prepare("repo/corpus")) == ["corpus/README.md", "corpus/a.py"]


def test_a_copied_submodule_whose_repository_is_gone_is_a_plain_folder(prepare):
    files = {"a.py": "a = 1\n", "lib/.git": "gitdir: ../.git/modules/lib\n", "lib/b.py": "b = 1\n"}
    tiny.write_tree(files | {"lib/.gitignore": "c.py\n", "lib/c.py": "c = 1\n"}, "tree")
    assert [row["location"] for row in prepare("tree").kept] == ["a.py", "lib/b.py"]


def test_pointers_of_git_lfs_are_not_code(attempt, prepare):
    shutil.copytree(CASES / "lfs_checkout", "repo")
    folder = prepare("repo")
    assert paths(folder) == ["app.py"]
    assert folder.dropped["lfs_pointer"] >= 3
    shutil.copy("repo/db/seed.sql", "train.parquet")
    attempt("train.parquet", out="other").refused("Git LFS")


def test_typescript_modules_are_code_and_their_settings_are_not(prepare):
    folder = prepare(shutil.copytree(CASES / "mts_checkout", "repo"))
    assert [row["language"] for row in folder.kept] == ["typescript"] * 4


def test_a_checkout_is_code_whatever_data_lies_in_it(prepare):
    tiny.git("repo", "init", "--quiet")
    tiny.write_tree({"repo/app.py": "a = 1\n"})
    tiny.write_jsonl("repo/fixtures.jsonl", map(tiny.program, range(50)))
    folder = prepare("repo")
    assert (paths(folder), folder.dropped) == (["app.py"], {"data_file": 1})


def test_other_rules_still_hold_in_an_ignored_folder(prepare):
    tiny.git("repo", "init", "--quiet")
    tiny.write_tree(
        {".gitignore": "lib/\nlocal.py\n", "lib/a.py": "a = 1\n", "lib/local.py": "b = 1\n"}, "repo"
    )
    assert paths(prepare("repo/lib")) == ["lib/a.py"]
    tiny.git("repo", "add", "--force", "lib/a.py")
    assert paths(prepare("repo/lib")) == ["lib/a.py"]


def test_data_under_a_name_of_code_or_prose_is_left_out_beside_code(prepare):
    words = "".join(f"word{number}\n" for number in range(5000))
    tiny.write_tree({"a.py": "a = 1\n", "words.txt": words, "fr.ts": "<?xml?>\n<!DOCTYPE TS>\n"}, "repo")
    assert paths(prepare("repo")) == ["a.py"]
    assert paths(prepare("repo", "--include", "*.txt")) == ["words.txt"]
