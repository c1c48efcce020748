"""From a bucket and into one, with the bytes of a local run."""

import errno
import shutil
import threading
from pathlib import Path

import pytest

from codetune import CodetuneError, leases
from codetune.buckets import RemotePath
from codetune.leases import Lease
from codetune.preprocess.phases import pack
from codetune.shards import copy_folder
from tests import tiny

TEXTS = [tiny.program(number) for number in range(60)]
FLAGS = ("--workers", 1, "--shard-size", 4000)


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "SECONDS_OF_SILENCE", 0.6)
    return f"memory://{tmp_path.name}"


def files_at(url):
    return {name: (RemotePath(url) / name).read_bytes() for name in RemotePath(url).files()}


def without_gitignore(folder):
    return {name: content for name, content in folder.files().items() if name != ".gitignore"}


@pytest.mark.slow
def test_code_a_model_and_shards_may_all_lie_in_s3(codetune, model, s3):
    files = {f"pkg/m{number}.py": text for number, text in enumerate(TEXTS)}
    files |= {".gitignore": "private.py\n", "private.py": "key = 1\n", "package.json": '{"content": "x"}'}
    tiny.write_tree(files | {"node_modules/lib/index.js": "let a = 1\n"}, "project")
    s3.put("project", "team/project", recursive=True)
    codetune("copy", model, "s3://team/model").ok()
    flags = ("--model", "s3://team/model", "--shard-size", 4000, "--seq-length", 64, "--workers", 2)
    codetune("preprocess", "--dataset", "project", "--out", "local", *flags).ok()
    assert not list(Path("cache").rglob("*.safetensors"))
    shutil.rmtree("project")
    codetune("preprocess", "--dataset", "s3://team/project", "--out", "s3://team/shards", *flags).ok()
    assert files_at("s3://team/shards") == without_gitignore(tiny.Folder("local"))
    codetune("train", "--shards", "s3://team/shards", "--max-steps", 1, "--lora-rank", 2).ok()
    assert "s3://team/model" in codetune("evaluate", "--json").ok().out
    codetune("train", "--shards", "local", "--model", "s3://team/shards").refused("no whole model")
    codetune("preprocess", "--dataset", "s3://team/project", "--out", "s3://nobodys/x", *flags).refused(
        "bucket"
    )


def test_a_rerun_keeps_finished_work_and_replaces_nothing_unasked(attempt, prepare, small_units, place):
    expected = without_gitignore(prepare(TEXTS, *FLAGS))
    calls = []
    honest = pack.pack_window

    def failing_once(context, window, starts):
        calls.append((window.split, window.number))
        if len(calls) == 4:
            raise OSError(errno.EIO, "Killed")
        honest(context, window, starts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pack, "pack_window", failing_once)
        assert attempt("corpus.jsonl", *FLAGS, out=place).code == 1
        assert "manifest.json" not in files_at(place)
        Path("lock").write_text("silent")
        RemotePath(f"{place}/.codetune/lock-of-the-dead").upload(Path("lock"))
        assert "Carrying on" in attempt("corpus.jsonl", *FLAGS, out=place).ok().err
    assert len(calls) == len(set(calls)) + 1
    assert files_at(place) == expected
    assert "nothing to do" in attempt("corpus.jsonl", *FLAGS, out=place).ok().err
    attempt(TEXTS[:9], *FLAGS, out=place).refused("--overwrite")
    attempt("corpus.jsonl", *FLAGS, "--overwrite", out=place).ok()
    assert files_at(place) == without_gitignore(prepare("corpus.jsonl", *FLAGS))

    RemotePath(f"{place}-theirs/README.md").upload(Path("lock"))
    attempt("corpus.jsonl", "--overwrite", out=f"{place}-theirs").refused("README.md is in the way")


def test_a_second_writer_is_refused(attempt, shards, place):
    with Lease(RemotePath(place) / ".codetune").held():
        attempt(TEXTS[:9], out=place).refused("Another run is writing")
        with pytest.raises(CodetuneError, match="Another run is writing"):
            copy_folder(shards, place)
    assert not files_at(place)


def test_writers_that_start_at_once_never_overlap(place):
    inside, crowds = [], []

    def write():
        try:
            with Lease(RemotePath(place)).held():
                inside.append(1)
                threading.Event().wait(0.02)
                crowds.append(len(inside))
                inside.pop()
        except CodetuneError:
            return

    threads = [threading.Thread(target=write) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(crowds) == {1}


def test_a_writer_that_was_taken_for_dead_writes_no_more(place):
    with Lease(RemotePath(place)).held() as lease:
        lease.check()
        RemotePath(place).remove_tree()
        threading.Event().wait(leases.SECONDS_OF_SILENCE)
        with pytest.raises(CodetuneError, match="Another run has begun"):
            lease.check()
