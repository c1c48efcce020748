import json
from pathlib import Path

import pytest

from tests import tiny

CODE = [
    {"content": tiny.program(n), "repo": f"owner{n // 20}/repo{n // 10}", "path": f"{n}.py"}
    for n in range(60)
]
CHAT = [{"prompt": r["path"], "completion": "a" * n + "b", "repo": r["repo"]} for n, r in enumerate(CODE)]
FLAGS = ("--seq-length", 96, "--shard-size", 700, "--validation-fraction", 0.2)


def content(folder):
    columns = ["input_ids", "completion_mask"][: len(folder.rows()[0]) - 1]
    return [
        (row["content_hash"], row["split"], [folder.pieces(row, c) for c in columns]) for row in folder.kept
    ]


@pytest.mark.parametrize(
    ("records", "flags"), [(CODE, ()), (CHAT, ()), (CODE, ("--no-spy", "--fim-rate", 0.5))]
)
def test_the_pieces_equal_those_of_a_run_that_never_saw_the_repository(codetune, prepare, records, flags):
    whole = prepare(records, *FLAGS, *flags, "--dedup", "none", out="whole")
    never = prepare([r for r in records if r["repo"] != "owner1/repo2"], *FLAGS, *flags, "--dedup", "none")
    Path("corpus.jsonl").unlink()
    codetune("remove", whole, "--repo", "Owner1/Repo2", "--out", "new").ok()
    codetune("verify", "new").ok()
    new = tiny.Folder("new")
    assert content(new) == content(never)
    assert new.manifest["documents"] == never.manifest["documents"]
    assert sum(len(row["input_ids"]) for row in new.rows()) == never.manifest["splits"]["train"]["tokens"]
    assert new.manifest["parent"] == whole.manifest["fingerprint"]
    assert "repo2" not in repr(new.ledger) + repr(new.files())


@pytest.mark.parametrize("packing", ["concat", "none"])
def test_other_packings_keep_each_text_and_can_be_cut_twice(codetune, prepare, packing):
    whole = prepare(CODE, *FLAGS, "--no-spy", "--packing", packing)
    codetune("remove", whole, "--repo", "owner0/*", "--out", "once").ok()
    codetune(
        "remove", "once", "--path", "33.py", "--hash", whole.ledger[41]["content_hash"], "--out", "twice"
    ).ok()
    assert tiny.Folder("twice").texts() == [CODE[n]["content"] for n in range(20, 60) if n not in (33, 41)]


@pytest.mark.parametrize("dedup", ["exact", "none"])
def test_a_copy_under_another_name_is_told_and_goes_only_when_asked(codetune, prepare, dedup):
    folder = prepare([*CODE[:30], CODE[0] | {"repo": "late/fork"}], "--no-spy", "--dedup", dedup)
    told = codetune("remove", folder, "--repo", "late/fork", "--out", "a").ok().err
    assert "1 in owner0/repo0" in told
    assert "--with-copies" in told
    assert CODE[0]["content"] in tiny.Folder("a").texts()
    codetune("remove", folder, "--repo", "late/fork", "--out", "b", "--with-copies").ok()
    assert tiny.Folder("b").texts() == [record["content"] for record in CODE[1:30]]


def test_a_list_and_names_that_match_nothing(codetune, prepare):
    folder = prepare(CODE)
    Path("out.txt").write_bytes(
        "# Asked\r\nhttps://github.com/owner0/repo1.git\r\n\r\n 55.py\r\nno/such\r\n".encode("utf-16")
    )
    result = json.loads(codetune("remove", folder, "--list", "out.txt", "--out", "new", "--json").ok().out)
    assert (result["documents"], result["unmatched"]) == (11, ["no/such"])
    codetune("remove", folder, "--repo", "no/such", "--out", "other").refused("no/such")
    codetune("remove", folder, "--path", "1.py", "--out", "new").refused("--overwrite")
    codetune("remove", folder, "--path", "1.py", "--out", folder).refused("itself", code=2)
    codetune("remove", folder, *(f"--repo=owner{n}/*" for n in range(3)), "--out", "other").refused("every")
    assert not Path("other").exists()


def test_a_repository_is_found_however_it_is_spelled(codetune, prepare):
    repos = [
        "git@github.com:al/r0.git",
        "github.com/al/r0",
        "al/r0/vendor/sub",
        "bo/x",
        "cy/y",
        "al/r01",
        None,
    ]
    records = [{"content": f"x = {n}\n", "repo": repo, "path": "a.py"} for n, repo in enumerate(repos)]
    folder = prepare([*records, {"content": "<reponame>al/r0<filename>b.py\ny = 1\n"}])
    Path("out.txt").write_text("https://github.com/al/r0/tree/main  # asked in May\nbo\ncy/y/a.py\n")
    assert (
        "1 stored documents name no"
        in codetune("remove", folder, "--list", "out.txt", "--out", "new").ok().err
    )
    assert [row["repo"] for row in tiny.Folder("new").ledger] == ["al/r01", None]


PATHS = [
    "a.py",
    "lib/a.py",
    "lib/b.sql",
    "lib/deep/c.sql",
    "library/d.py",
    "p/[id].ts",
    "p/i.ts",
    "q/*.md",
    "q/e.md",
]


@pytest.mark.parametrize(
    ("flags", "gone"),
    [
        (("--path", "a.py"), ["a.py"]),
        (("--path", "lib/"), ["lib/a.py", "lib/b.sql", "lib/deep/c.sql"]),
        (("--path", "*.sql", "--path", "deep/"), ["lib/b.sql", "lib/deep/c.sql"]),
        (("--path", "*.sql", "--path", "lib/b.sql"), ["lib/b.sql", "lib/deep/c.sql"]),
        (("--path", "me/app/lib/*.sql"), ["lib/b.sql"]),
        (("--path", "p/[id].*"), ["p/[id].ts"]),
        (("--path", "q/*.md"), [path for path in PATHS if path.startswith("q/")]),
        (("--path", "lib", "--path", "[ai].py", "--path", "p/i.ts"), ["p/i.ts"]),
        (("--list", "asked.txt"), ["a.py"]),
    ],
)
def test_a_path_may_be_a_pattern(codetune, prepare, flags, gone):
    folder = prepare(
        [{"content": f"x = {n}\n", "repo": "me/app", "path": path} for n, path in enumerate(PATHS)]
    )
    Path("asked.txt").write_text("a.py\nlib/\n*.sql\n")
    removal = json.loads(codetune("remove", folder, *flags, "--out", "new", "--json").ok().out)
    assert [row["path"] for row in tiny.Folder("new").kept] == [path for path in PATHS if path not in gone]
    assert removal["documents"] == len(gone)


def test_without_leaves_out_what_remove_would_take(codetune, prepare):
    whole = prepare(CODE, *FLAGS, out="whole")
    names = [
        "git@github.com:Owner0/repo1.git",
        "owner2",
        "3.py",
        "owner1/repo2/25.py",
        whole.ledger[30]["content_hash"],
    ]
    Path("asked.txt").write_bytes("\r\n".join(names).encode("utf-16"))
    codetune("remove", whole, "--list", "asked.txt", "--out", "removed").ok()
    without = prepare(CODE, *FLAGS, "--without", "asked.txt")
    assert content(without) == content(tiny.Folder("removed"))
    assert without.dropped == {"opted_out": 33}
    assert "owner2" not in repr(without.ledger) + repr(without.files())


@pytest.mark.parametrize(
    ("name", "gone"),
    [
        ("src/tree/node.py", [0]),
        ("github.com/deepmind/tree/", [2]),
        ("https://github.com/deepmind/sonnet/tree/main/docs", [3]),
        ("forker/sonnet", [3]),
        ("reporter", [3]),
    ],
)
def test_an_opt_out_takes_exactly_what_it_names(codetune, prepare, name, gone):
    places = [("src/app", "src/tree/node.py"), ("src/app", "src/a.py"), ("deepmind/tree", "b.py")]
    places.append(("deepmind/sonnet", "c.py"))
    records = [
        {"content": f"x = {n}\n", "max_stars_repo_name": repo, "max_stars_repo_path": path}
        | {"max_issues_repo_name": repo, "max_forks_repo_name": repo}
        for n, (repo, path) in enumerate(places)
    ]
    records[3] |= {"max_issues_repo_name": "reporter/sonnet", "max_forks_repo_name": "forker/sonnet"}
    Path("asked.txt").write_text(name)
    codetune("remove", prepare(records), "--list", "asked.txt", "--out", "removed").ok()
    for folder in (tiny.Folder("removed"), prepare(records, "--without", "asked.txt", out="without")):
        assert folder.texts() == [f"x = {n}\n" for n in range(4) if n not in gone]


def test_a_removal_that_was_cut_off_finishes_and_another_is_refused(codetune, shards):
    first, second = (
        ("remove", shards, "--hash", row["content_hash"], "--out", "out") for row in shards.kept[:2]
    )
    codetune(*first).ok()
    expected = tiny.Folder("out").files()
    codetune(*second).refused("--overwrite")
    codetune(*first).ok()
    assert tiny.Folder("out").files() == expected
