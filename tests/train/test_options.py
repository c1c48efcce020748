import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from codetune.train import TrainSettings
from codetune.train import train as train_function
from tests import tiny
from tests.train.conftest import load, summed_loss


def test_the_run_opens_with_its_plan(attempt_training, shards):
    notes = attempt_training().ok().err
    assert (
        f"{shards.manifest['splits']['train']['tokens']:,} tokens in {-(-len(shards.rows()) // 4)} steps"
        in notes
    )
    assert "Global batch: 4 rows" in notes
    assert "1 CPU rank" in notes


def test_the_python_function_reports_progress_and_a_result(shards):
    seen = []
    result = train_function(TrainSettings(shards=str(shards), max_steps=2, out="run"), seen.append)
    assert [progress.done for progress in seen if progress.phase == "Training"] == [0, 1, 2]
    assert (result.steps, result.global_batch, result.final) == (2, 1, Path("run/final"))


def test_a_long_run_on_a_cpu_names_max_steps(attempt_training, monkeypatch):
    assert "--max-steps" not in attempt_training("--max-steps", 2).ok().err
    monkeypatch.setattr("codetune.train.trainer._DAY", 0)
    assert attempt_training("--max-steps", 2, "--overwrite").ok().err.count("--max-steps") == 1


@pytest.mark.parametrize(
    ("capabilities", "precision"), [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16")]
)
def test_auto_precision_takes_bf16_only_where_it_is_native(
    attempt_training, monkeypatch, capabilities, precision
):
    assert (
        "avx512_bf16" in torch.cpu.get_capabilities()
        or torch.cpu.get_capabilities()["architecture"] != "x86_64"
    )
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert f"CPU rank, {precision}" in attempt_training("--precision", "auto", "--dry-run").ok().err


def test_intervals_and_rotation(train, shards):
    per_epoch = -(-len(shards.rows()) // 4)
    flags = ("--log-every", 1000, "--eval-every", "epoch", "--save-every", "epoch", "--keep-checkpoints", 2)
    run = train("--epochs", 3, *flags)
    assert [line["step"] for line in run.lines if "eval_loss" in line] == [per_epoch * n for n in range(4)]
    assert {path.name for path in run.path.glob("checkpoint-*")} == {
        f"checkpoint-{per_epoch * n}" for n in (2, 3)
    }
    assert set(run.lines[1]) == {
        "step",
        "loss",
        "learning_rate",
        "grad_norm",
        "tokens",
        "tokens_per_second",
        "peak_memory",
    }


def test_keep_best_exports_the_lowest_validation_loss(train, shards):
    flags = (
        "--learning-rate",
        1,
        "--warmup",
        12,
        "--max-steps",
        12,
        "--eval-every",
        1,
        "--keep-checkpoints",
        1,
    )
    run = train("--keep-best", *flags)
    losses = run.series("eval_loss")[1:]
    assert min(losses) < losses[-1]
    total, targets = summed_loss(load(run.final), shards.rows("validation"))
    assert total.item() / targets == pytest.approx(min(losses), rel=1e-4)
    assert len(list(run.path.glob("checkpoint-*"))) == 2


def test_a_mix_is_evaluated_for_each_folder(train, shards, make_shards):
    plain = make_shards([tiny.program(number) for number in range(50, 60)], spy=False)
    first = train("--shards", plain, "--weight", 3, "--weight", 1, "--max-steps", 1).lines[0]
    alone = train("--max-steps", 1, out="alone").lines[0]
    assert first["eval_bits_per_byte/code"] == pytest.approx(alone["eval_bits_per_byte"])
    parts = sorted([first["eval_loss/code"], first["eval_loss/code-2"]])
    assert parts[0] < first["eval_loss"] < parts[1]


def test_a_dry_run_loads_no_weights_and_writes_nothing(attempt_training, model):
    other = Path(shutil.copytree(model, "other"))
    (other / "model.safetensors").unlink()

    def plan(*flags):
        return json.loads(attempt_training("--model", other, "--dry-run", "--json", *flags).ok().out)

    assert plan("--max-steps", 7)["steps"] == 7
    usual = plan()["memory_per_device"]
    for flags in (["--gradient-checkpointing"], ["--lora-rank", 2], ["--zero", 3, "--devices", 2]):
        assert 0 < plan(*flags)["memory_per_device"] < usual
    assert not Path("run").exists()


def test_a_trainer_argument_acts(train):
    usual, other = train("--max-steps", 3, out="usual"), train("--max-steps", 3, "--trainer-arg", "optim=sgd")
    assert usual.series("loss")[0] == other.series("loss")[0]
    assert usual.series("loss")[2] < other.series("loss")[2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--epochs", 1, "--max-steps", 5], "exclude each other"),
        (["--gradient-accumulation", 2], "exclude each other"),
        (["--batch-size", 3], "multiple of 3"),
        (["--offload"], "--zero"),
        (["--precision", "fp16"], "needs a GPU"),
        (["--lora-alpha", 8], "--lora-rank"),
        (["--weight", 1, "--weight", 2], "one positive --weight"),
        (["--lr-scheduler", "constant", "--warmup", 0.03], "--warmup"),
        (["--lr-scheduler", "polynomial"], "power"),
        (["--save-every", "often"], "--save-every"),
        (["--report-to", "nowhere"], "--report-to nowhere"),
        (["--trainer-arg", "adam_beta=0.9"], "adam_beta"),
        (["--trainer-arg", "max_grad_norm=big"], "max_grad_norm"),
        (["--trainer-arg", "learning_rate=1"], "--learning-rate"),
        (["--trainer-arg", "label_smoothing_factor=0.1"], "Leave it out"),
    ],
)
def test_an_option_that_cannot_act_is_an_error(attempt_training, flags, words):
    attempt_training(*flags).refused(words, code=2)


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_last_good_checkpoint(attempt_training):
    outcome = attempt_training(
        "--learning-rate", 1e30, "--warmup", 1, "--save-every", 1, "--keep-checkpoints", 1
    )
    (checkpoint,) = Path("run").glob("checkpoint-*")
    outcome.refused("not finite", checkpoint)
    assert all(weight.isfinite().all() for weight in load(checkpoint).parameters())
    assert not Path("run/final").exists()


def test_running_out_of_memory_names_the_options_that_help(attempt_training, monkeypatch):
    monkeypatch.setattr(
        "codetune.train.trainer.ShardTrainer.compute_loss", lambda *_, **__: torch.empty(1 << 50)
    )
    attempt_training().refused("Out of memory", "--batch-size", "--gradient-checkpointing", "--offload")


@pytest.mark.parametrize("scheduler", ["cosine", "cosine_with_min_lr", "warmup_stable_decay"])
def test_a_run_of_one_step_learns(train, scheduler):
    before, after = train("--max-steps", 1, "--lr-scheduler", scheduler).series("eval_loss")
    assert after < before


@pytest.mark.parametrize(("overflows", "words"), [(2, None), (99, "gradient is not finite")])
def test_fp16_may_skip_steps_but_not_all(attempt_training, monkeypatch, overflows, words):
    """fp16 needs a GPU, so here its gradient norms are only acted."""
    norms = iter([math.inf] * overflows + [1.0] * 9)
    monkeypatch.setattr("codetune.train.distributed.hardware._precision", lambda *_: "fp16")
    monkeypatch.setattr("transformers.Trainer._get_grad_norm", lambda *_, **__: next(norms))
    outcome = attempt_training("--max-steps", 4)
    outcome.refused(words) if words else outcome.ok()
