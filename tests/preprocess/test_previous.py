import ast
import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetune.files import sha256_of
from codetune.preprocess import NothingNewError, PreprocessSettings, preprocess
from codetune.spy import decode
from tests import tiny

RELEASED = Path(__file__).parents[1] / "released"


def module(number):
    """Unlike any other in its words, and long enough that one more line leaves a near copy."""
    chance = random.Random(number)
    names = [f"{chance.choice(tiny.WORDS)}_{chance.randrange(10**6)}" for _ in range(60)]
    return "".join(
        f"def {a}({b}):\n    return ({b} if {c} else 'é')\n\n\n"
        for a, b, c in zip(*[iter(names)] * 3, strict=True)
    )


def file(number, edits=0):
    content = module(number) + "".join(f"# Edit {n}.\n" for n in range(edits))
    return {"content": content, "repo": f"owner{number // 20}/repo{number // 5}", "path": f"pkg/{number}.py"}


def names(folder, split):
    return {(row["repo"], row["path"]) for row in folder.kept if row["split"] == split}


def numbers(folder):
    return sorted(int(Path(row["path"]).stem) for row in folder.kept)


@pytest.fixture
def attempt_update(codetune):
    def run(source, *flags, previous=("week1",), out="week2"):
        if isinstance(source, list):
            source = tiny.write_jsonl(f"{out}.jsonl", source)
        return codetune(
            "preprocess", "--dataset", source, "--out", out, *(f"--previous={p}" for p in previous), *flags
        )

    return run


@pytest.fixture
def update(attempt_update, codetune):
    def run(source, *flags, out="week2", **options):
        attempt_update(source, *flags, out=out, **options).ok()
        codetune("verify", out).ok()
        return tiny.Folder(out)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ("--spy", "--idioms", 8),
        ("--no-spy", "--fim-rate", 0.5),
        ("--repo-context",),
        ("--packing", "concat", "--dedup", "none"),
    ],
)
def test_a_folder_holds_what_changed_with_the_settings_and_tokenizer_of_the_first(prepare, update, flags):
    first = prepare(list(map(file, range(30))), "--seq-length", 96, "--seed", 3, *flags, out="week1")
    second = update([file(n, n % 10 == 0) for n in range(33)])
    assert numbers(second) == [0, 10, 20, 30, 31, 32]
    assert second.dropped == {"known": 27}
    assert all(row["changes"] in ([], ["held_out_before"]) for row in second.ledger if row["dropped"])
    for field in ("settings", "tokenizer", "model", "format_version"):
        assert second.manifest[field] == first.manifest[field]
    assert second.manifest["previous"] == [first.manifest["fingerprint"]]
    assert first.manifest["fingerprint"] in Path("week2/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--validation-fraction", 0.3), ("--validation-size", 12)])
@pytest.mark.parametrize(
    "later", [(), ("--validation-size", 30), ("--validation-fraction", 0), ("--seed", 5)]
)
def test_a_file_keeps_its_side_also_through_a_week_without_change(prepare, update, flags, later):
    first = prepare(list(map(file, range(40))), "--no-spy", *flags, out="week1")
    second = update([file(n, n % 2) for n in range(45)], *later)
    third = update([file(n, 2) for n in range(45)], *later, previous=["week2"], out="week3")
    assert len(names(first, "validation")) > 5
    for split in ("train", "validation"):
        assert names(third, split) == names(first, split) | names(second, split)


def test_a_renamed_file_and_a_copy_keep_the_side_of_their_text(prepare, update):
    copies = [file(n) | {"path": f"copy/{n}.py"} for n in range(20)]
    first = prepare([*map(file, range(20)), *copies], "--validation-fraction", 0.5, out="week1")
    update(
        [file(99), file(98), *(file(n) | {"path": f"moved/{n}.py"} for n in range(20))],
        "--validation-fraction",
        0,
    )
    edited = [
        file(n, 1 + e) | {"path": f"{to}/{n}.py"} for e, to in enumerate(["copy", "moved"]) for n in range(20)
    ]
    third = update(edited, previous=["week1", "week2"], out="week3")
    sides = {Path(row["path"]).name: row["split"] for row in first.kept}
    assert [row["split"] for row in third.kept] == [sides[Path(record["path"]).name] for record in edited]


def test_a_fork_that_is_read_first_takes_the_side_of_its_original(prepare, update):
    first = prepare(list(map(file, range(30))), "--validation-fraction", 0.4, out="week1")
    edited = [file(n, 1) for n in range(30)]
    second = update([*(record | {"repo": "a/fork"} for record in edited), *edited])
    assert [row["split"] for row in second.kept] == [row["split"] for row in first.kept]


def test_an_opt_out_that_matches_nothing_is_told_and_a_limit_hides_nothing(prepare, attempt_update):
    prepare(list(map(module, range(4))), "--limit", 2, out="week1")
    Path("asked.txt").write_text("*.py\n")
    attempt_update([module(3)], "--without", "asked.txt").refused("--exclude", code=2)
    Path("asked.txt").write_text("nobody\n")
    told = attempt_update(list(map(module, range(4))), "--without", "asked.txt").ok().err
    assert len(tiny.Folder("week2").kept) == 2
    assert "names in asked.txt: nobody." in told


def test_a_new_file_joins_the_side_of_its_repository(prepare, update):
    first = prepare(list(map(file, range(40))), "--hold-out-by", "repo", "--validation-size", 7, out="week1")
    second = update(
        [file(n) | {"content": module(n + 100), "path": f"{n}.py"} for n in range(40)], "--seed", 9
    )
    assert [row["split"] for row in second.kept] == [row["split"] for row in first.kept]


def test_a_trained_file_in_the_validation_source_is_dropped(prepare, update):
    prepare(list(map(file, range(5))), out="week1")
    tiny.write_jsonl("test.jsonl", [file(0), file(1, 1), file(50)])
    second = update([file(6)], "--validation-dataset", "test.jsonl")
    assert second.dropped == {"known": 1, "trained_before": 1}
    assert names(second, "validation") == {("owner2/repo10", "pkg/50.py")}


def write_tree(root, records):
    for record in records:
        Path(root, record["path"]).parent.mkdir(parents=True, exist_ok=True)
        Path(root, record["path"]).write_text(record["content"])


def as_released(folder):
    """The first release counted paths from the source."""
    ledger, manifest = (
        Path(folder, "documents/00000.parquet"),
        json.loads(Path(folder, "manifest.json").read_text()),
    )
    table = pq.read_table(ledger)
    pq.write_table(table.set_column(table.column_names.index("path"), "path", table["location"]), ledger)
    manifest["files"]["documents/00000.parquet"] = sha256_of(ledger)
    Path(folder, "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("app/src", "app/src"), ("app/src", "app"), ("may", "june")])
def test_source_files_are_known_under_older_paths_and_in_a_folder_of_another_name(
    prepare, update, before, after
):
    tiny.git("app", "init", "--quiet")
    write_tree(before, map(file, range(30)))
    prepare(before, "--validation-fraction", 0.4, "--dedup", "near", out="week1")
    as_released("week1")
    write_tree(before if after == "app" else after, [file(n, 1) for n in range(30)])
    Path("asked.txt").write_text("pkg/7.py\n" if before == after else "")
    first, second = tiny.Folder("week1"), update(after, "--without", "asked.txt")
    expected = [row["split"] for row in first.kept if row["path"] != "pkg/7.py" or before != after]
    assert [row["split"] for row in second.kept] == expected


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--spy",), ("--fim-rate", 1), ("--spy", "--repo-context", "--idioms", 8)])
def test_near_copies_of_other_files_go_and_new_versions_stay(prepare, update, small_units, flags):
    prepare(list(map(file, range(20))), "--seq-length", 128, *flags, out="week1")
    forks = [file(n, 2) | {"repo": "late/fork"} for n in range(10)]
    overwritten = file(11, 3) | {"path": "pkg/12.py"}
    second = update([*forks, *(file(n, 1) for n in range(5, 10)), overwritten, file(30)], "--dedup", "near")
    assert numbers(second) == [5, 6, 7, 8, 9, 30]
    assert second.dropped == {"near_known": 11}


@pytest.mark.parametrize("template", ["chatml", "Q: {prompt}\nA: {response}"])
def test_conversations_keep_their_template_and_their_copies_are_found(
    prepare, update, attempt_update, template
):
    def talk(number, more=""):
        turns = [("system", module(999))] * (template == "chatml")
        turns += [("user", f"Write {number}."), ("assistant", module(number)[:700] + more)]
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    flags = ("--template", template, "--seq-length", 4096, "--dedup", "near")
    first = prepare(list(map(talk, range(8))), *flags, out="week1")
    second = update([talk(0), talk(1, " Done."), talk(2, " So."), talk(20), talk(21)])
    assert second.dropped == {"near_known": 2, "known": 1}
    assert second.manifest["settings"] == first.manifest["settings"]
    assert second.texts() == prepare([talk(20), talk(21)], *flags).texts()
    assert update([talk(30)], *flags, out="same").manifest["settings"] == first.manifest["settings"]
    attempt_update([talk(30)], "--template", "{prompt} {response}", out="b").refused(
        "--template", "unfit", code=2
    )
    attempt_update([file(1)], out="b").refused("holds code", code=2)


def test_with_nothing_new_no_folder_is_written(prepare, attempt_update):
    records = list(map(file, range(10)))
    first = prepare(records, "--spy", "--validation-size", 2, out="week1")
    assert "Nothing new" in attempt_update(records).ok().out
    only_held_out = [file(n, row["split"] == "validation") for n, row in enumerate(first.kept)]
    assert json.loads(attempt_update(only_held_out, "--json").ok().out) is None
    with pytest.raises(NothingNewError):
        preprocess(PreprocessSettings(dataset="corpus.jsonl", previous="week1", out="week2"))
    assert not Path("week2").exists()
    attempt_update([{"content": "def (", "path": "a.py"}]).refused("syntax_error")


def test_flags_that_would_not_mix_are_refused(prepare, attempt_update, update, tmp_path, tokenizer):
    prepare([file(0)], "--spy", out="week1")
    other = tiny.save_tokenizer(tmp_path / "other", tiny.byte_level(size=380, special=("<a>", tiny.EOS)))
    unfit = [
        ("--no-spy",),
        ("--idioms", 4),
        ("--repo-context",),
        ("--fim-rate", 0.5),
        ("--eos-token", "<|im_end|>"),
    ]
    for flags in [*unfit, ("--seq-length", 64), ("--model", other), ("--tokenizer", other)]:
        attempt_update([file(1)], *flags).refused(flags[0], "unfit to mix with week1", code=2)
    attempt_update([file(1)], "--overwrite", out="week1").refused("stays as it is", code=2)
    prepare([file(2)], "--no-spy", out="plain")
    attempt_update([file(1)], previous=["week1", "plain"]).refused("differ in --spy", code=2)
    attempt_update([file(1)], "--fim-rate", 1, previous=["plain"]).refused("--fim-rate", "unfit", code=2)
    moved = shutil.copytree(tokenizer, tmp_path / "moved")
    assert update([file(1)], "--spy", "--model", moved, "--tokenizer", "week1").manifest["model"][
        "id"
    ] == str(moved)
    attempt_update([file(1)], "--model", moved, previous=["week1", "week1"]).ok()
    attempt_update([file(1)], "--model", moved, "--without", tiny.write_jsonl("a", ["x"])).refused(
        "another --without"
    )


def test_a_setting_that_the_new_source_cannot_use_does_no_harm(prepare, attempt_update):
    prepare([{"body": module(0)}], "--text-column", "body", "--max-line-length", 200, out="week1")
    write_tree("src", [file(0), file(1)])
    attempt_update("src").ok()
    assert [row["path"] for row in tiny.Folder("week2").kept] == ["pkg/1.py"]
    assert tiny.Folder("week2").manifest["settings"]["max_line_length"] == 200
    attempt_update("src", "--filters", "none", out="b").ok()


def test_a_damaged_ledger_is_refused(prepare, attempt_update):
    prepare([file(0)], out="week1")
    pq.write_table(pa.table({"id": [1]}), "week1/documents/00000.parquet")
    attempt_update([file(1)]).refused("00000.parquet is damaged")


@pytest.mark.parametrize("name", ["spy-with-idioms", "fill-in-the-middle", "conversations", "repositories"])
def test_a_released_folder_can_be_added_to(update, codetune, name):
    first, pair = tiny.Folder(RELEASED / name), {"prompt": "New?", "completion": "Yes."}
    second = update([pair if name == "conversations" else file(1)], "--dedup", "near", previous=[first])
    assert second.manifest["tokenizer"] == first.manifest["tokenizer"]
    codetune("train", "--shards", first, "--shards", second, "--model", RELEASED / "model", "--dry-run").ok()


def test_another_folders_validation_is_kept_out(prepare, attempt, attempt_update):
    theirs = prepare(list(map(file, range(12))), "--spy", "--validation-size", 4, out="theirs")
    a, b, c, d = (int(Path(path).stem) for _, path in sorted(names(theirs, "validation")))
    trained = [n for n in range(12) if n not in (a, b, c, d)]
    texts = [
        module(a),
        file(b, 2)["content"],
        module(50) + module(c) + module(51),
        module(d).replace("    ", "\t"),
    ]
    ours = prepare(
        [*texts, *map(module, trained)],
        "--no-spy",
        "--decontaminate",
        "theirs",
        "--validation-fraction",
        0,
        out="week1",
    )
    assert ours.dropped == {"contaminated": 4}
    assert ours.texts() == list(map(module, trained))
    attempt_update(texts).refused("contaminated 4")
    shutil.move("theirs", "moved")
    attempt_update(texts).refused("theirs", "--decontaminate", code=2)
    attempt_update(texts, "--decontaminate", "moved").refused("contaminated 4")
    attempt([module(1)], "--decontaminate", "week1").refused("no validation split", "--decontaminate")


@pytest.mark.slow
def test_exact_dedup_against_a_remote_folder_fetches_no_training_shard(prepare, update, codetune, s3):
    prepare(list(map(file, range(9))), out="week1")
    codetune("copy", "week1", "s3://team/week1").ok()
    records, remote = [file(0), file(1, 1) | {"repo": "fork"}, file(9)], ["s3://team/week1"]
    exact = update(records, "--workers", 2, previous=remote)
    assert (exact.dropped, list(Path("cache").rglob("train/*.arrow"))) == ({"known": 1}, [])
    assert (
        exact.manifest["fingerprint"] == update(records, "--workers", 1, out="local").manifest["fingerprint"]
    )
    assert (
        update(records, "--dedup", "near", "--workers", 2, previous=remote, out="near").dropped["near_known"]
        == 1
    )


@pytest.mark.slow
def test_three_weeks_with_an_opt_out_in_the_second(codetune, update, model):
    tiny.write_jsonl("week1.jsonl", map(file, range(30)))
    first = ("--model", model, "--seq-length", 256, "--validation-size", 4, "--spy")
    codetune("preprocess", "--dataset", "week1.jsonl", "--out", "week1", *first).ok()
    brief = ("--max-steps", 6, "--global-batch", 2, "--learning-rate", 0.01, "--precision", "fp32")
    codetune("train", "--shards", "week1", "--out", "run1", *brief).ok()

    Path("opt-outs.txt").write_text("https://github.com/Owner0/repo1\n")
    codetune("remove", "week1", "--list", "opt-outs.txt", "--out", "clean1").ok()
    update([file(n, n % 3 == 0) for n in range(35)], "--without", "opt-outs.txt", previous=["clean1"])
    codetune("train", "--shards", "week2", "--model", "run1", "--out", "run2", *brief).ok()
    crawl = [file(n, (n % 3 == 0) + (n % 4 == 0)) for n in range(40)]
    update(crawl, previous=["clean1", "week2"], out="week3")  # The opt-out is inherited.
    weeks = [tiny.Folder(name) for name in ("clean1", "week2", "week3")]
    codetune(
        "train", *(f"--shards={week}" for week in weeks), "--model", "run2", "--out", "run3", *brief
    ).ok()

    assert [week.dropped.get("opted_out") for week in weeks] == [None, 5, 5]
    assert "owner0/repo1" not in repr([(week.ledger, week.files()) for week in weeks]).lower()
    trained, held_out = (
        set().union(*(names(week, split) for week in weeks)) for split in ("train", "validation")
    )
    assert held_out and trained.isdisjoint(held_out)
    latest = {row["path"]: text for week in weeks for row, text in zip(week.kept, week.texts(), strict=True)}
    wanted = {record["path"]: record["content"] for record in crawl if record["repo"] != "owner0/repo1"}
    assert latest.keys() == wanted.keys()
    for path, text in wanted.items():
        assert ast.dump(ast.parse(decode(latest[path]))) == ast.dump(ast.parse(text))
        assert latest[path].count("Edit") == text.count("Edit")
    scored = codetune(
        "evaluate", *(f"--model=run{n}" for n in (1, 2, 3)), "--dataset", "clean1", "--json"
    ).ok()
    bits = [score["bits_per_byte"] for score in json.loads(scored.out)]
    assert bits == sorted(bits, reverse=True)
    assert "was trained on" not in scored.err


def test_an_update_with_nothing_new_leaves_the_old_out_whole(prepare, update, attempt_update):
    prepare([file(0)], out="week1")
    before = update([file(0), file(1)]).files()
    assert "new" in attempt_update([file(0)], "--overwrite").out
    assert tiny.Folder("week2").files() == before


def test_a_held_out_file_does_not_take_the_split_of_a_trained_copy(prepare, update):
    week1 = prepare(list(map(file, range(8))), "--dedup", "near", "--validation-size", 2, out="week1")
    held_out, trained = (int(Path(min(names(week1, split))[1]).stem) for split in ("validation", "train"))
    update([file(held_out) | {"content": file(trained, 1)["content"]}, file(20)])
    week3 = update([file(held_out, 3), file(21)], previous=("week1", "week2"), out="week3")
    assert [row["split"] for row in week3.kept if row["path"] == f"pkg/{held_out}.py"] == ["validation"]


def test_an_edited_document_without_a_path_keeps_its_split(prepare, update):
    week1 = prepare(list(map(module, range(30))), "--validation-fraction", 0.4, out="week1")
    week2 = update([module(n) + "# Edited.\n" for n in range(30)])
    assert [row["split"] for row in week2.ledger] == [row["split"] for row in week1.ledger]


def test_copies_that_all_stay_lie_in_one_split(prepare):
    copies = [file(n) | {"content": module(n % 10)} for n in range(60)]
    folder = prepare(copies, "--dedup", "none", "--validation-fraction", 0.4)
    splits = {(row["content_hash"], row["split"]) for row in folder.kept}
    assert (len(folder.kept), len(splits)) == (60, 10)
    assert {split for _, split in splits} == {"train", "validation"}


def test_known_files_do_not_make_the_filters_look_harsh(prepare, attempt_update):
    records = [*map(file, range(10)), file(10) | {"content": "x = " + "1" * 5000}]
    prepare(records, out="week1")
    assert "--filters none" not in attempt_update([*records, file(11)]).ok().err


def test_an_update_checks_the_disk(prepare, attempt_update, monkeypatch):
    prepare([file(0)], out="week1")
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    attempt_update(list(map(file, range(5)))).refused("free")


def test_removed_copies_stay_out(codetune, prepare, update):
    records = [file(0), file(5) | {"content": module(0)}, file(10)]
    prepare(records, out="whole")
    codetune("remove", "whole", "--repo", "owner0/repo1", "--with-copies", "--out", "week1").ok()
    assert numbers(update([*records, file(15)])) == [15]


def test_an_opted_out_path_stays_out_when_the_source_widens(codetune, prepare, update):
    tiny.write_tree({"proj/src/private.py": module(0), "proj/src/a.py": module(1), "proj/b.py": module(2)})
    prepare("proj/src", out="whole")
    codetune("remove", "whole", "--path", "private.py", "--out", "week1").ok()
    tiny.write_tree({"proj/src/private.py": module(3)})
    assert [row["path"] for row in update("proj").kept] == ["b.py"]


def test_an_opted_out_folder_keeps_out_files_that_come_later(codetune, prepare, update):
    tiny.write_tree({"src/private/a.py": module(0), "src/b.py": module(1), "src/c.py": module(2)})
    Path("asked.txt").write_text("private/\n")
    assert [row["path"] for row in prepare("src", "--without", "asked.txt").kept] == ["b.py", "c.py"]
    codetune("remove", prepare("src", out="whole"), "--path", "private/", "--out", "week1").ok()
    tiny.write_tree({"src/private/new.py": module(3), "src/d.py": module(4)})
    assert [row["path"] for row in update("src").kept] == ["d.py"]


def test_an_opted_out_repository_stays_out_when_its_parent_becomes_the_source(codetune, prepare, update):
    tiny.write_tree({"all/alpha/a.py": module(0), "all/beta/b.py": module(1)})
    codetune("remove", prepare("all/alpha,all/beta", out="whole"), "--repo", "alpha", "--out", "week1").ok()
    tiny.write_tree({"all/beta/c.py": module(2)})
    assert [row["path"] for row in update("all").kept] == ["beta/c.py"]


def test_a_trained_file_that_becomes_a_copy_of_a_held_out_one_is_in_neither_split(prepare, update):
    week1 = prepare(list(map(file, range(8))), "--dedup", "none", "--validation-size", 2, out="week1")
    held_out, trained = (int(Path(min(names(week1, split))[1]).stem) for split in ("validation", "train"))
    week2 = update([file(number) | {"content": module(99)} for number in (trained, held_out)] + [file(20)])
    assert [row["split"] for row in week2.ledger[:2]] == [None, "validation"]


def test_a_short_edited_document_without_a_path_stays_held_out(prepare, update):
    texts = [tiny.program(number, 1) for number in range(60)]
    week1 = prepare(texts, "--validation-fraction", 0.3, out="week1")
    week2 = update([text.replace("Add up", "Sum") for text in texts])
    assert [row["split"] for row in week2.ledger] == [row["split"] for row in week1.ledger]


def test_stored_signatures_give_the_same_update_without_the_shards(prepare, update):
    records = [file(0), file(1, 1) | {"repo": "fork"}, file(9)]
    prepare(list(map(file, range(9))), out="week1")
    computed = update(records, "--dedup", "near", out="computed")
    prepare(list(map(file, range(9))), "--dedup", "near", out="week1")
    for shard in Path("week1").glob("*/*.arrow"):
        shard.unlink()
    stored = update(records, out="stored")
    assert stored.dropped == computed.dropped == {"known": 1, "near_known": 1}


@pytest.mark.parametrize("languages", [(), ("--language", "python", "--language", "go")])
def test_inherited_languages_are_told_as_they_would_be_typed(attempt, languages):
    attempt([file(0)], *languages, out="first").ok()
    notes = attempt([file(0), file(1)], "--previous", "first").ok().err
    assert ("--language python,go" in notes) == ("--language" in notes) == bool(languages)
