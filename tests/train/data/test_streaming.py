"""Training from a remote folder that is larger than its cache."""

import math
import os
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

from codetune.train.data import streaming
from codetune.train.trainer import ShardTrainer
from tests import tiny
from tests.conftest import thorough
from tests.shards.server import serving_folder
from tests.train.conftest import Run


@pytest.fixture(scope="module")
def many(make_shards):
    folder = make_shards([tiny.program(number, 4) for number in range(43)], shard_size=1, spy=False)
    assert len(folder.shards["train"]) == 40
    return folder


def size_for(folder, shards):
    splits = folder.manifest["splits"]
    validation = sum(shard["bytes"] for shard in splits["validation"]["shards"])
    return validation + shards * max(shard["bytes"] for shard in splits["train"]["shards"])


def as_flag(size):
    return "--cache-size", f"{size / 1e6:.6f}MB"


def cached():
    """The training shards in the cache, whole or on their way."""
    return list(Path("cache").glob("*/**/train/*"))


@pytest.mark.slow
def test_each_row_is_trained_once_through_a_small_cache_despite_faults(many, train, monkeypatch):
    rows, counts = [], []
    honest = ShardTrainer.training_step

    def watched(trainer, model, inputs, *more):
        rows.append(inputs["batch"].tokens.tolist())
        counts.append(len(cached()))
        return honest(trainer, model, inputs, *more)

    monkeypatch.setattr(ShardTrainer, "training_step", watched)
    with serving_folder(many.path, fault_rate=0.25) as server:
        train(*as_flag(size_for(many, 9)), "--batch-size", 1, data=server.url)
    assert sorted(rows) == sorted(row["input_ids"] for row in many.rows())
    assert max(counts) <= 9
    assert server.faults >= 3
    assert {count for path, count in server.served.items() if path.endswith(".arrow")} == {1}
    assert Path("run/final/codetune_documents.bin").stat().st_size >= 40 * 8


def test_it_starts_after_the_first_few_shards(many, train):
    with serving_folder(many.path) as server:
        train("--max-steps", 1, *as_flag(size_for(many, 30)), data=server.url)
    assert len([path for path in server.served if path.startswith("train/")]) <= 14


@pytest.mark.slow
def test_a_folder_that_fits_trains_as_a_local_one(many, train):
    with serving_folder(many.path) as server:
        train("--max-steps", 6, data=server.url).assert_like(
            train("--max-steps", 6, data=many, out="local"), 1e-9
        )


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["stall", thorough("refusal")])
def test_an_outage_loses_no_finished_step(many, train, attempt_training, monkeypatch, outage):
    monkeypatch.setattr(streaming, "PAUSES", (0,))
    flags = ("--max-steps", 16, "--global-batch", 16, "--batch-size", 16, *as_flag(size_for(many, 9)))
    is_over = threading.Event()

    def stall(request):
        is_over.wait(100)

    def terminate_once_it_waits():
        while not is_over.wait(0.5):
            metrics = Path("run/metrics.jsonl")
            if (
                metrics.exists()
                and '"loss"' in metrics.read_text()
                and time.time() - metrics.stat().st_mtime > 2
            ):
                os.kill(os.getpid(), signal.SIGTERM)
                return

    with serving_folder(many.path) as server:
        server.most_served = 15
        server.on_outage = stall if outage == "stall" else lambda request: request.send_error(403)
        if outage == "stall":
            threading.Thread(target=terminate_once_it_waits).start()
        outcome = attempt_training(*flags, data=server.url)
        is_over.set()
        last_step = Run("run").series("step")[-1]
        outcome.refused(
            "SIGTERM" if outage == "stall" else "credentials", f"checkpoint-{last_step}", "--resume"
        )
        assert 0 < last_step < 16
        server.most_served = math.inf
        train(*flags, "--resume", data=server.url).assert_like(train(*flags, data=server.url, out="whole"))


@pytest.mark.slow
def test_it_resumes_exactly_on_two_ranks_that_share_the_cache_and_from_a_local_copy(
    many, train, attempt_training
):
    flags = ("--max-steps", 40, "--save-every", 15, "--keep-checkpoints", 3)
    small = as_flag(size_for(many, 9))
    with serving_folder(many.path) as server:
        whole = train(*flags, *small, data=server.url, out="whole")
        for name in ("ranks", "local"):
            shutil.copytree(
                "whole", name, ignore=shutil.ignore_patterns("final", "checkpoint-30", "checkpoint-40")
            )
        shutil.rmtree("cache")
        server.served.clear()
        attempt_training(
            *flags, *as_flag(size_for(many, 4)), "--resume", data=server.url, out="ranks"
        ).refused("--cache-size")
        train(*flags, *small, "--resume", "--devices", 2, data=server.url, out="ranks").assert_like(whole)
        assert {count for path, count in server.served.items() if path.endswith(".arrow")} == {1}
    train(*flags, "--resume", data=many, out="local").assert_like(whole)


@pytest.mark.slow
def test_a_run_that_began_on_a_local_folder_keeps_its_order(many, train, attempt_training):
    flags = ("--max-steps", 4, "--save-every", 2)
    whole = train(*flags, data=many, out="whole")
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("final", "checkpoint-4"))
    with serving_folder(many.path) as server:
        attempt_training(*flags, "--resume", *as_flag(size_for(many, 9)), data=server.url).refused(
            "needs a cache of"
        )
        train(*flags, "--resume", data=server.url).assert_like(whole)


@pytest.mark.slow
def test_a_shard_that_stays_damaged_stops_the_run(many, attempt_training, monkeypatch):
    monkeypatch.setattr(streaming, "PAUSES", (0,) * 4)
    damaged = Path(shutil.copytree(many, "damaged"), "train/00007.arrow")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    with serving_folder("damaged") as server:
        attempt_training(*as_flag(size_for(many, 9)), data=server.url).refused("00007.arrow", "checksum")
    assert not Path("run/final").exists()


@pytest.mark.slow
def test_it_streams_from_s3(many, train, codetune, s3):
    codetune("copy", many, "s3://team/many").ok()
    run = train(*as_flag(size_for(many, 9)), "--global-batch", 8, data="s3://team/many")
    assert run.series("tokens")[-1] == many.manifest["splits"]["train"]["tokens"]
    assert len(cached()) <= 9


def test_a_dry_run_refuses_a_cache_that_would_spoil_the_shuffle(many, attempt_training):
    with serving_folder(many.path) as server:
        outcome = attempt_training("--dry-run", *as_flag(size_for(many, 5)), data=server.url)
        outcome.refused("Raise --cache-size")
        kilobytes = float(re.search(r"a cache of (\S+) kB", outcome.err)[1])
        attempt_training("--dry-run", *as_flag(1000 * kilobytes), data=server.url).ok()
