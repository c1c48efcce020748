"""Real DeepSpeed and real launchers, on CPU ranks."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from codetune import CodetuneError
from codetune.shards import inspect_folder
from codetune.train import TrainSettings
from codetune.train import train as train_from_python
from codetune.train.distributed import zero
from tests import tiny
from tests.conftest import run_process, thorough
from tests.shards.damage import SHARD, flip
from tests.train.conftest import BASE, Run, execution, load, summed_loss

FLAGS = ("--epochs", 2, "--batch-size", 1, "--save-every", 3, "--keep-checkpoints", 9, "--weight-decay", 0.5)
FLAGS += ("--new-token-rate", 0.01)


@pytest.fixture(scope="module")
def shards(make_shards):
    """Seven rows of unequal length and one to validate on, so that ranks run out of rows."""
    texts = [tiny.program(number, 1 + number % 2) for number in range(8)]
    data = make_shards(texts, seq_length=256, packing="none", validation_size=1)
    assert (len(data.rows()), len(data.rows("validation"))) == (7, 1)
    return data


@pytest.fixture(scope="module")
def plain(shards, tmp_path_factory):
    """The reference, which is trained once."""
    out = tmp_path_factory.mktemp("plain")
    run_process("train", "--shards", shards, "--out", out, *BASE, *FLAGS).ok()
    return Run(out)


def engine_config(run):
    (file, *_) = run.path.glob("checkpoint-3/global_step3/*model_states.pt")
    return torch.load(file, weights_only=False)["ds_config"]["zero_optimization"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "offload"), [(0, False), (2, False), (3, True), thorough(1, False), thorough(2, True)]
)
def test_two_ranks_give_a_plain_runs_losses_and_weights(
    attempt_training, plain, shards, monkeypatch, stage, offload
):
    if stage == 2:
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")  # Left alone, this turns ZeRO into DDP.
    Path("train.py").write_text("raise SystemExit('not this one')")
    flags = (*FLAGS, "--zero", stage, *["--offload"] * offload)
    attempt_training(*flags, "--devices", 2).ok()
    run = Run("run")
    run.assert_like(plain)
    assert execution()["attention"] == "per_piece"
    assert execution()["fused_loss"]
    if stage:
        assert engine_config(run)["stage"] == stage
        assert ("offload_optimizer" in engine_config(run)) == offload
    model = load(run.final)
    total, targets = summed_loss(model, shards.rows("validation"))
    assert total.item() / targets == pytest.approx(run.series("eval_loss")[-1], rel=1e-5)
    assert model.config.use_cache
    assert (run.final / "tokenizer.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "before", "after"), [(3, 1, 2), thorough(2, 2, 2), thorough(2, 2, 1)])
def test_a_run_resumes_on_another_number_of_devices(train, stage, before, after):
    flags = (*FLAGS, "--epochs", 4, "--zero", stage)
    whole = train(*flags, "--devices", before, out="whole")
    train(*flags, "--devices", after, "--resume-from", "whole/checkpoint-3").assert_like(
        whole, tolerance=1e-5
    )


@pytest.mark.thorough
def test_lora_under_zero_3_equals_plain_lora_also_when_resumed(train, attempt_training):
    flags = (*FLAGS, "--lora-rank", 2)
    expected, sharded = train(*flags, out="expected"), (*flags, "--zero", 3, "--devices", 2)
    attempt_training(*sharded).ok()
    assert execution()["fused_loss"]
    Run("run").assert_like(expected)
    train(*sharded, "--resume-from", "run/checkpoint-3", out="resumed").assert_like(expected)


@pytest.mark.slow
def test_bf16_under_zero_stays_close(train, plain):
    run = train(*FLAGS, "--zero", 2, "--devices", 2, "--precision", "bf16", "--gradient-checkpointing")
    for name in ("loss", "grad_norm"):
        assert run.series(name) == pytest.approx(plain.series(name), rel=0.03)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def train_arguments(shards):
    return ("codetune", "train", "--shards", shards, "--out", "run", *BASE, *FLAGS)


@pytest.mark.slow
def test_two_nodes_under_torchrun(plain, shards):
    meeting = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())

    def node(rank):
        arguments = (*meeting, "--node-rank", rank, "-m", *train_arguments(shards), "--zero", 2)
        return run_process(*arguments, command=[sys.executable, "-m", "torch.distributed.run"]).ok()

    with ThreadPoolExecutor(2) as nodes:
        first, second = nodes.map(node, [0, 1])
    assert "Next:" in first.out
    assert "Next:" not in second.out
    Run("run").assert_like(plain)


@pytest.mark.thorough
def test_the_deepspeed_launcher_with_a_config_of_ones_own(plain, shards):
    config = {"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}, "bf16": {"enabled": "auto"}}
    Path("ds.json").write_text(json.dumps(config))
    launcher = ("--num_gpus", 2, "--master_addr", "127.0.0.1", "--master_port", free_port(), "--module")
    command = [str(Path(sys.executable).with_name("deepspeed"))]
    run_process(*launcher, *train_arguments(shards), "--deepspeed", "ds.json", command=command).ok()
    Run("run").assert_like(plain)
    assert engine_config(Run("run"))["stage"] == 3


@pytest.mark.thorough
def test_tasks_started_by_srun_join_up(plain, shards):
    shared = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def task(rank):
        return run_process(
            *train_arguments(shards)[1:], env=shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        ).ok()

    with ThreadPoolExecutor(2) as tasks:
        assert "2 CPU ranks" in next(tasks.map(task, "01")).err
    Run("run").assert_like(plain)


@pytest.mark.parametrize(
    "config",
    [
        {"scheduler": {"type": "WarmupLR"}},
        {"optimizer": {}},
        {"train_batch_size": 64},
        {"fp16": {"enabled": True}},
    ],
)
def test_a_deepspeed_config_that_conflicts_is_refused(attempt_training, config):
    Path("ds.json").write_text(json.dumps(config))
    attempt_training("--deepspeed", "ds.json", "--dry-run").refused("ds.json", *config, code=2)


def test_a_model_that_deepspeed_did_not_wrap_is_refused():
    with pytest.raises(CodetuneError, match="ZeRO-2 was asked for, but no DeepSpeed engine"):
        zero.check_engine(torch.nn.Linear(1, 1), 2)


def test_fewer_rows_than_one_batch_are_trained_on(train, shards):
    run = train("--global-batch", 64)
    assert run.series("tokens") == [shards.manifest["splits"]["train"]["tokens"]]


@pytest.mark.slow
def test_deepspeed_without_a_stage_is_refused_in_half_precision(attempt_training):
    Path("ds.json").write_text("{}")
    attempt_training("--deepspeed", "ds.json", "--precision", "bf16").refused("ZeRO stage", code=2)


def test_a_rank_that_sees_only_its_own_gpu_is_told_what_to_ask_for(attempt_training, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    attempt_training().refused("--gpus-per-node", code=2)


@pytest.mark.slow
def test_ranks_hand_back_progress_and_their_own_error_which_torchs_launcher_loses(own_shards):
    flip(own_shards / SHARD)
    reported = []
    with pytest.raises(CodetuneError, match=SHARD):
        train_from_python(TrainSettings(shards=str(own_shards), devices=2), reported.append)
    assert "Verifying" in {progress.phase for progress in reported}

    local = {"rdzv_backend": "static", "rdzv_endpoint": "127.0.0.1:0", "rdzv_configs": {"rank": 0}}
    config = LaunchConfig(1, 1, 1, run_id="test", max_restarts=0, local_addr="127.0.0.1", **local)
    with pytest.raises(ChildFailedError) as failure:
        elastic_launch(config, inspect_folder)("missing")
    assert failure.value.__cause__ is None
