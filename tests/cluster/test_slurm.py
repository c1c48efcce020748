"""The script in docs/training.md, on two nodes of a real Slurm."""

import json
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.cluster.hosts import wait_until
from tests.train.conftest import Run

DOCS = Path(__file__).parents[2] / "docs/training.md"
STEPS = 500  # More than fit in the first attempt.
FLAGS = (
    f"--global-batch 2 --zero 3 --max-steps {STEPS} --precision fp32 --learning-rate 1e-3 --cache-size 0.1MB"
)


@pytest.fixture(scope="module")
def submit(hosts, slurm, stored_model):
    tiny.write_jsonl(hosts.folder / "head/code.jsonl", [tiny.program(number) for number in range(300)])
    flags = ("--seq-length", 32, "--shard-size", 1000, "--no-spy", "--model", stored_model)
    hosts.run("head", "codetune", "preprocess", "--dataset", "code.jsonl", "--out", "s3://team/code", *flags)

    def run(name, limit, more="", out=None):
        """Only the sizes, the times and the places of the documented script are changed."""
        (script,) = re.findall(r"```sh\n(#!/bin/bash.*?)```", DOCS.read_text(), re.DOTALL)
        for old, new in {
            "--ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --mem 0": "--ntasks-per-node 1 --cpus-per-task 1",
            "--time 24:00:00 --signal TERM@600": f"--time {limit} --signal TERM@30",
            "< 700": "< 130",
            "s3://team/shards": "s3://team/code",
            "/data/run": str(out or hosts.folder / name),
            "--global-batch 256": f"{FLAGS} {more}",
        }.items():
            assert old in script
            script = script.replace(old, new)
        (hosts.folder / f"head/{name}.sh").write_text(script)
        log = hosts.folder / f"{name}.log"
        return hosts.run("head", "sbatch", "--parsable", "--output", log, f"{name}.sh").strip()

    return run


def ending_of(hosts, job, seconds):
    wait_until(lambda: not hosts.run("head", "squeue", "-h").strip(), seconds, "the job's end")
    return dict(re.findall(r"(JobState|Restarts)=(\w+)", hosts.run("head", "scontrol", "show", "job", job)))


def test_a_requeued_job_ends_at_the_weights_of_an_unbroken_one_and_is_one_run_in_mlflow(
    hosts, submit, mlflow
):
    ending = ending_of(hosts, submit("requeued", "2:00", "--report-to mlflow"), 1200)
    log = (hosts.folder / "requeued.log").read_text()
    assert ending["JobState"] == "COMPLETED", log
    assert int(ending["Restarts"]) > 0
    assert "Resuming from" in log
    assert "Rows are shuffled among" in log

    listing = (
        "import mlflow; print(mlflow.search_runs(search_all_experiments=True).to_json(orient='records'))"
    )
    (run,) = json.loads(hosts.run("head", "python", "-c", listing))
    manifest = json.loads(hosts.run("head", "codetune", "inspect", "s3://team/code", "--json"))
    assert (run["status"], run["tags.steps"], run["params.shards"]) == (
        "FINISHED",
        str(STEPS),
        manifest["fingerprint"],
    )
    assert run["metrics.loss"] == pytest.approx(Run(hosts.folder / "requeued").series("loss")[-1])

    assert ending_of(hosts, submit("unbroken", "20:00"), 1200) == {"JobState": "COMPLETED", "Restarts": "0"}
    ours, theirs = (
        load_file(hosts.folder / name / "final/model.safetensors") for name in ("requeued", "unbroken")
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_the_job_ends_soon_after_a_rank_is_killed(hosts, submit):
    job = submit("killed", "20:00")
    metrics = hosts.folder / "killed/metrics.jsonl"
    wait_until(lambda: metrics.exists() and '"loss"' in metrics.read_text(), 300, "the first steps")
    on_node = hosts.processes("node2")
    running = psutil.process_iter(["cmdline"], ad_value=[])
    (rank,) = [found.pid for found in running if found.pid in on_node and "train" in found.info["cmdline"]]
    started = time.monotonic()
    os.kill(rank, signal.SIGKILL)
    assert ending_of(hosts, job, 180) == {"JobState": "FAILED", "Restarts": "0"}
    print(f"The job ended {time.monotonic() - started:.0f} s after its rank.")


def test_an_out_that_the_nodes_do_not_share_is_refused(hosts, submit):
    assert ending_of(hosts, submit("unshared", "20:00", out="/mnt/run"), 300)["JobState"] == "FAILED"
    assert "storage that all nodes share" in (hosts.folder / "unshared.log").read_text()
    assert not list(hosts.folder.glob("node*/run/checkpoint-*"))
