"""No fault costs finished work, and none changes a byte."""

import contextlib
import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from codetune.preprocess.phases import map as mapping
from codetune.preprocess.phases import pack
from tests import tiny
from tests.conftest import run_process

TEXTS = [tiny.program(number % 2900) for number in range(3000)]
# The command, but with units so small that this corpus has dozens.
SMALL_UNITS = """
import signal
from codetune.cli import main
from codetune.sources.formats import json_records
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
json_records.UNIT_BYTES = 30_000
main()
"""
COMMAND = (sys.executable, "-c", SMALL_UNITS)


@pytest.fixture(scope="module")
def job(tmp_path_factory, tokenizer):
    """The arguments of a run, and the files that it must give."""
    folder = tmp_path_factory.mktemp("job")
    source = tiny.write_jsonl(folder / "corpus.jsonl", TEXTS)
    arguments = [
        "preprocess",
        "--dataset",
        source,
        "--model",
        tokenizer,
        "--spy",
        "--shard-size",
        8000,
        "--out",
    ]
    run_process(*arguments, folder / "out", "--workers", 1, command=COMMAND).ok()
    return [*map(str, arguments), "out"], tiny.Folder(folder / "out").files()


@contextlib.contextmanager
def started(arguments, *flags, until):
    """Yields the process and its children, once `until` matches a file."""
    command = [*COMMAND, *arguments, *map(str, flags or ("--workers", 2))]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        while run.poll() is None and not any(Path("out").glob(until)):
            time.sleep(0.002)
        children = psutil.Process(run.pid).children() if run.poll() is None else []
        try:
            yield run, children
        finally:
            run.kill()
    deadline = time.monotonic() + 30
    while (alive := [child for child in children if is_alive(child)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_kill_9_at_seeded_moments_in_every_phase_changes_nothing(job):
    (arguments, expected), chance = job, random.Random(0)
    units, shards = sorted(chance.sample(range(35), 2)), sorted(chance.sample(range(25), 2))
    moments = [".codetune/run.json", *(f".codetune/*/units/{n}.records" for n in units)]
    for moment in [*moments, *(f".codetune/*/staged/train/{n:05d}.arrow*" for n in shards), "documents/*"]:
        finished = {path: path.stat().st_mtime_ns for path in Path("out").glob(".codetune/*/units/*.records")}
        with started(arguments, until=moment) as (run, _):
            time.sleep(chance.random() / 200)
            run.kill()
        if moment == moments[-1] or "staged" in moment:
            assert finished
            assert {path: path.stat().st_mtime_ns for path in finished if path.exists()} == finished
        assert moment == "documents/*" or not Path("out/manifest.json").exists()
    run_process(*arguments, command=COMMAND).ok()
    assert tiny.Folder("out").files() == expected


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dead worker", "ctrl-c"])
def test_a_dead_worker_or_ctrl_c_ends_the_run_and_leaves_no_process(job, fault):
    arguments, expected = job
    with started(arguments, until=".codetune/*/units/3.records") as (run, children):
        if fault == "ctrl-c":
            os.killpg(run.pid, signal.SIGINT)
        else:
            next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
        errors = run.communicate(timeout=30)[1]
    assert run.returncode == (130 if fault == "ctrl-c" else 1)
    assert "Traceback" not in errors
    assert not Path("out/manifest.json").exists()
    assert "Carrying on" in run_process(*arguments, command=COMMAND).ok().err
    assert tiny.Folder("out").files() == expected


@pytest.mark.slow
@pytest.mark.parametrize("module", [mapping, pack])
def test_a_full_disk_stops_the_run_and_the_same_command_carries_on(attempt, prepare, small_units, module):
    flags, write, calls = ("--workers", 1, "--shard-size", 2000), module.write_array, iter(range(99))
    expected = prepare(TEXTS[:100], *flags, out="whole").files()

    def filling(path, values):
        if next(calls) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        write(path, values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "write_array", filling)
        attempt("corpus.jsonl", *flags).refused("No space left", "same command")
    assert not Path("out/manifest.json").exists()
    attempt("corpus.jsonl", *flags, "--seed", 1).refused("unfinished", "--seed", "--overwrite")
    assert "Carrying on" in attempt("corpus.jsonl", *flags, "--overwrite").ok().err
    assert tiny.Folder("out").files() == expected


def test_a_finished_folder_is_left_alone_and_a_change_is_noticed(attempt, codetune, model):
    flags = ("--seq-length", 64)
    attempt(TEXTS[:9], *flags).ok()
    assert "nothing to do" in attempt("corpus.jsonl", *flags).ok().err
    attempt("corpus.jsonl", *flags, "--spy").refused("--overwrite")
    source, before = Path("corpus.jsonl"), Path("corpus.jsonl").stat()
    source.write_bytes(source.read_bytes().replace(b"Module 1", b"Module X"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    attempt(source, *flags).refused("other source data", "--overwrite")
    codetune("train", "--shards", shutil.move("out", "moved"), "--model", model, "--max-steps", 1).ok()


@pytest.mark.slow
def test_a_cluster_gives_the_same_bytes_also_when_a_worker_is_killed(job, cluster):
    arguments, expected = job
    with cluster.get_client() as client:
        workers = list(client.run(os.getpid).values())
    flags = ("--cluster", cluster.scheduler_address)
    run_process(*arguments, *flags, command=COMMAND).ok()
    assert tiny.Folder("out").files() == expected
    shutil.rmtree("out")
    with started(arguments, *flags, until=".codetune/*/units/3.records") as (run, _):
        os.kill(workers[0], signal.SIGKILL)
        assert not Path("out/manifest.json").exists()
        errors = run.communicate(timeout=200)[1]
    assert run.returncode == 0, errors
    assert tiny.Folder("out").files() == expected


def test_a_task_that_outlives_its_run_cannot_write_into_the_next(attempt, prepare, monkeypatch):
    def interrupted(*arguments):
        late.append(arguments)
        raise OSError(errno.EIO, "Interrupted")

    def overtaken(*arguments):
        mapping.map_unit(*arguments)
        mapping.write_array(late[0][0].scratch.tokens(0), np.zeros(9999, "<u2"))

    late = []
    monkeypatch.setattr("codetune.preprocess.execution.scheduling.map_unit", interrupted)
    assert attempt(["old = 1\n"], "--no-spy").code == 1
    monkeypatch.setattr("codetune.preprocess.execution.scheduling.map_unit", overtaken)
    assert prepare(["new = 2\n"], "--no-spy").texts() == ["new = 2\n"]


def test_a_refusal_comes_before_anything_is_overwritten(attempt, prepare):
    before = prepare(TEXTS[:9]).files()
    attempt("corpus.jsonl", "--overwrite", "--cluster", "nonsense://127.0.0.1:1").refused("--cluster", code=2)
    attempt("corpus.jsonl", out="hf://datasets/team/shards").refused("codetune copy", code=2)
    assert tiny.Folder("out").files() == before
