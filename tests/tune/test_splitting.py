"""Which lines are the test, and that nothing else has them."""

import shutil
from pathlib import Path

import pytest

from codetune.retrieval.checkout import list_code, read_code
from codetune.sources.history import ages_of
from codetune.tune.splitting import split
from tests import tiny
from tests.tune.conftest import NEW, OLD, code, commit

EDITED = "old/m2 [a].py"


def split_of(folder="project", trained=(), oldest=None):
    return split(Path(folder), read_code(list_code(Path(folder), ())), list(trained), 1000, oldest)


def lines_in(test, path):
    return [gap.middle for gap in test.gaps if gap.path == path]


def test_the_test_is_the_added_lines_and_no_older_file_keeps_a_call_to_them(project):
    calls = "    audit(load_100_0(path, 1))\n    audit(load_101_0(path, 2))\n"
    commit({EDITED: OLD[EDITED].replace("    return check_2_1", calls + "    return check_2_1")})
    tiny.write_tree({"project/unsaved.py": code(200, 1)})
    test = split_of()
    assert set(test.paths) == {*NEW, EDITED, "unsaved.py"}
    assert lines_in(test, EDITED) == calls.replace("    ", "").splitlines()
    assert {document.location: document.text for document in test.older} == OLD
    assert {file.path: file.text for file in test.gaps[0].repository} == OLD
    first, second = (gap for gap in test.gaps if gap.path == EDITED)
    assert first.prefix + first.middle + "\n    " == second.prefix
    assert first.suffix == second.suffix == "\n" + OLD[EDITED][OLD[EDITED].index("    return check_2_1") :]


def test_code_that_was_moved_reformatted_reverted_or_copied_is_not_new():
    tiny.git("project", "init", "--quiet")
    older = OLD | {f"more/m{number}.py": code(number, 6) for number in range(20, 40)}
    commit(older)
    commit({"old/m5 [a].py": code(5, 1)} | {f"bulk/{number}.py": code(number, 6) for number in range(40, 70)})
    commit(NEW)
    tiny.git("project", "mv", "old/m1 [a].py", "renamed.py")
    moved = {EDITED: code(2, 1), "old/m3 [a].py": code(3) + code(2).removeprefix(code(2, 1))}
    reformatted = {"old/m4 [a].py": code(4).replace("(path, ", "(\n        path,\n        ")}
    commit(moved | reformatted | {"old/m5 [a].py": code(5), "copy.py": code(20, 6)})
    assert set(split_of().paths) == set(NEW)


def test_a_line_that_was_trained_on_is_not_tested_wherever_it_has_gone(project):
    merged = {path: text + code(300 + number, 2) for number, (path, text) in enumerate(NEW.items())}
    commit({f"bulk/{number}.py": code(number) for number in range(40, 70)})
    commit(merged)
    gaps = split_of(trained=[*OLD.values(), *(code(300 + number, 2) for number in range(5))]).gaps
    assert gaps
    assert not any("_30" in gap.middle for gap in gaps)


def test_a_subfolder_has_its_own_history_and_paths_from_the_root(project):
    commit({f"old/n{number}.py": code(50 + number, 2) for number in range(4)})
    assert set(split_of("project/old").paths) == {f"old/n{number}.py" for number in range(4)}
    assert ages_of(Path("project/old"))["n1.py"] == 0


def test_code_that_was_moved_into_the_folder_is_not_new(project):
    commit({"lib/a.py": code(60, 2), "lib/b.py": code(61, 2), "old/more.py": code(62)})
    commit({f"old/n{number}.py": code(50 + number, 2) for number in range(4)})
    tiny.git("project", "mv", "lib", "old/lib")
    commit({})
    assert set(split_of("project/old").paths) == {f"old/n{number}.py" for number in range(4)}


def test_after_a_commit_that_is_too_large_to_replay_its_files_are_drawn(project):
    large = {f"large/{number}.py": code(number) for number in range(60, 70)}
    commit(large)
    test = split_of(trained=[*OLD.values(), *NEW.values()])
    assert (test.since, len(test.paths) >= 4, set(test.paths) <= set(large)) == (None, True, True)


def test_what_a_merge_brought_counts_whatever_the_settings_say(project):
    tiny.git("project", "config", "log.diffMerges", "combined")
    tiny.git("project", "switch", "--quiet", "--create", "side")
    commit({"merged.py": code(70, 2)})
    tiny.git("project", "switch", "--quiet", "-")
    tiny.git("project", "merge", "--quiet", "--no-ff", "--no-edit", "side")
    assert ages_of(Path("project"))["merged.py"] == 0
    assert "merged.py" in split_of().paths


def test_a_partial_clone_knows_every_age_and_says_what_it_lacks(project, codetune, model):
    commit({EDITED: code(71)})
    tiny.git("project", "config", "uploadpack.allowFilter", "true")
    tiny.git(".", "clone", "--quiet", "--filter=blob:none", Path("project").absolute().as_uri(), "copy")
    assert ages_of(Path("copy")) == ages_of(Path("project"))
    assert "partial clone" in codetune("tune", "copy", "--model", model, "--dry-run").ok().err


@pytest.mark.parametrize("kind", ["shallow", "no git", "no commit"])
def test_without_history_whole_files_are_held_out(project, kind):
    tiny.git(".", "clone", "--quiet", "--depth", "1", Path("project").absolute().as_uri(), "copy")
    if kind != "shallow":
        shutil.rmtree("copy/.git")
    if kind == "no commit":
        tiny.git("copy", "init", "--quiet")
    test = split_of("copy")
    assert (test.since, len(test.paths), len(test.older)) == (None, 4, 21)
    assert {document.location for document in test.older}.isdisjoint(test.paths)
