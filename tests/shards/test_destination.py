from pathlib import Path

from codetune.shards import destination
from tests import tiny

TEXTS = [tiny.program(number) for number in range(30)]


def test_overwrite_removes_only_what_codetune_wrote(prepare):
    assert len(prepare(TEXTS, "--shard-size", 500).shards["train"]) > 3
    for name in ("out/notes.txt", "out/train/mine.arrow"):
        Path(name).write_text("mine")
    prepare(TEXTS[:3])
    assert sorted(path.name for path in Path("out/train").iterdir()) == ["00000.arrow", "mine.arrow"]
    assert Path("out/notes.txt").read_text() == "mine"
    assert not Path("out/validation").exists()


def test_someone_elses_file_with_one_of_our_names_is_never_replaced(attempt):
    Path("out").mkdir()
    for name in ("README.md", "manifest.json"):
        Path("out", name).write_text("{}")
        attempt(TEXTS, "--overwrite").refused(name, "in the way")
        assert Path("out", name).read_text() == "{}"
        Path("out", name).unlink()


def test_two_runs_cannot_write_one_folder(attempt):
    with destination.claim(Path("out")):
        attempt(TEXTS).refused("Another run")
    attempt(TEXTS).ok()
