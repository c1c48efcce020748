import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from codetune.files import locked
from codetune.models import runs
from tests import tiny
from tests.conftest import thorough
from tests.forked import ForkedCommand
from tests.train.conftest import BASE, Run

pytestmark = pytest.mark.slow

KEEP = ("--epochs", 3, "--save-every", 4, "--keep-checkpoints", 99)


def break_off(whole, step):
    """A copy of a finished run, as if it had been killed some time after the checkpoint at `step`."""
    shutil.copytree(whole.path, "run", ignore=shutil.ignore_patterns("final"))
    for number, path in runs.checkpoints_in(Path("run")).items():
        if number > step:
            shutil.rmtree(path)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "lo')


@pytest.mark.parametrize(
    "flags", [(), ("--lora-rank", 2, "--lora-dropout", 0.2), ("--keep-best", "--eval-every", 3)]
)
def test_resuming_in_the_second_epoch_gives_the_same_bits(train, other_model, shards, flags):
    flags = (*KEEP, *flags, "--model", other_model(attention_dropout=0.2))
    whole = train(*flags, out="whole")
    assert len(shards.rows()) / 4 < 8 < len(shards.rows()) / 2
    break_off(whole, 8)
    train(*flags, "--resume").assert_like(whole, tolerance=0)
    train(*flags, "--resume-from", "whole/checkpoint-8", out="copy").assert_like(whole, tolerance=0)


def test_resuming_reads_no_earlier_row(train, monkeypatch, shards):
    from codetune.shards.reader import SplitReader

    break_off(train(*KEEP, "--epochs", 1, out="whole"), 4)
    honest, read = SplitReader.__getitem__, []
    monkeypatch.setattr(
        SplitReader, "__getitem__", lambda self, row: read.append(len(self)) or honest(self, row)
    )
    train(*KEEP, "--epochs", 1, "--resume")
    assert read.count(len(shards.rows())) == len(shards.rows()) - 4 * 4


@pytest.mark.parametrize("damage", [runs.STATE, "optimizer.pt"])
def test_a_half_written_checkpoint_is_passed_over(train, attempt_training, damage):
    whole = train(*KEEP, out="whole")
    break_off(whole, 8)
    os.truncate(f"run/checkpoint-8/{damage}", 10)
    notes = attempt_training(*KEEP, "--resume").ok().err
    assert "checkpoint-8 is incomplete" in notes
    assert "Resuming from run/checkpoint-4" in notes
    Run("run").assert_like(whole, tolerance=0)


def test_another_run_cannot_be_resumed(train, attempt_training, make_shards):
    break_off(train(*KEEP, out="whole"), 4)
    other = make_shards([tiny.program(number) for number in range(20, 32)])
    attempt_training(*KEEP, "--resume", data=other).refused("other --shards")
    for flag, value in (("--global-batch", 8), ("--seed", 1), ("--learning-rate", 0.5)):
        attempt_training(*KEEP, "--resume", flag, value).refused(flag, "checkpoint-4")
    assert Path("run/checkpoint-4/model.safetensors").exists()


def test_a_used_folder_is_never_overwritten_unasked(train, attempt_training):
    first = train(*KEEP)
    before = (first.final / "model.safetensors").read_bytes()
    Path("run/notes.txt").write_text("mine")
    attempt_training().refused("--resume or --overwrite")
    attempt_training(*KEEP, "--resume-from", "run/checkpoint-4").refused("--overwrite")
    attempt_training("--model", "run", "--overwrite").refused("--model lies in")
    with locked(Path("run"), ".lock"):
        attempt_training("--overwrite").refused("Another run")
    assert train(*KEEP, "--resume").lines == first.lines
    assert (first.final / "model.safetensors").read_bytes() == before
    train("--max-steps", 1, "--overwrite")
    assert {path.name for path in Path("run").glob("[!.]*")} == {
        "checkpoint-1",
        "final",
        "metrics.jsonl",
        "notes.txt",
    }


LONG = ("--max-steps", 60, "--save-every", 3, "--keep-checkpoints", 1, "--eval-every", 20)


def start_and_wait_for_a_step(shards, *flags):
    metrics = Path("run/metrics.jsonl")
    before = metrics.read_bytes() if metrics.exists() else b""
    command = ForkedCommand("train", "--shards", shards, "--out", "run", *BASE, *flags)
    while not (metrics.exists() and b'"loss"' in (now := metrics.read_bytes()) and len(now) > len(before)):
        assert command.process.is_alive(), command.outcome()
        time.sleep(0.005)
    return command


@pytest.mark.thorough
def test_kill_9_at_random_moments_changes_nothing(train, shards):
    chance = random.Random(0)
    for _ in range(3):
        command = start_and_wait_for_a_step(shards, *LONG, "--resume")
        time.sleep(chance.uniform(0, 0.2))
        command.send(signal.SIGKILL)
        assert command.outcome()[0] == -signal.SIGKILL
    train(*LONG, "--resume").assert_like(train(*LONG, out="whole"), tolerance=0)


@pytest.mark.parametrize("devices", [1, 2])
def test_sigterm_saves_a_checkpoint_first(train, shards, devices):
    command = start_and_wait_for_a_step(shards, "--max-steps", 60, "--devices", devices)
    command.send(signal.SIGTERM)
    status, notes = command.outcome()
    assert status == 1
    assert "Carry on with --resume" in notes
    assert runs.read_state(Path(f"run/checkpoint-{Run('run').lines[-1]['step']}"))
    train("--max-steps", 60, "--resume").assert_like(train("--max-steps", 60, out="whole"), tolerance=1e-3)


def test_ranks_end_when_the_command_is_killed(shards):
    command = start_and_wait_for_a_step(shards, "--max-steps", "1M", "--devices", 2)
    command.send(signal.SIGKILL)
    assert command.outcome()[0] == -signal.SIGKILL


def test_resume_never_removes_a_checkpoint_that_was_once_whole(train, attempt_training):
    run = train("--max-steps", 2)
    shutil.rmtree(run.final)
    (run.path / "checkpoint-2/optimizer.pt").unlink()
    attempt_training("--max-steps", 2, "--resume").refused("checkpoint-2", "--overwrite")


def test_adapters_do_not_resume_on_other_weights_or_arguments(train, attempt_training, other_model):
    flags = ("--model", other_model(), "--lora-rank", 2)
    train(*flags, "--max-steps", 1)
    attempt_training(*flags, "--max-steps", 2, "--resume", "--trainer-arg", "optim=sgd").refused(
        "--trainer-arg"
    )
    other_model(initializer_range=0.5)
    attempt_training(*flags, "--max-steps", 2, "--resume").refused("other weights")


@pytest.mark.parametrize(("devices", "presses"), [(1, 1), (1, 2), thorough(2, 1)])
def test_ctrl_c_saves_a_checkpoint_unless_it_is_repeated(shards, devices, presses):
    command = start_and_wait_for_a_step(
        shards, "--max-steps", 400, "--global-batch", 64, "--devices", devices
    )
    command.send(signal.SIGINT)
    if presses == 2:
        next(line for line in command.stderr if "Ctrl-C again" in line)
        command.send(signal.SIGINT)
    status, notes = command.outcome()
    assert status == 130
    assert "Stopped." in notes
    assert any(map(runs.read_state, runs.checkpoints_in(Path("run")).values())) == (presses == 1)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, attempt_training, name):
    whole = train(*KEEP, out="whole")
    break_off(whole, 8)
    with Path("run/checkpoint-8", name).open("rb+") as file:
        file.seek(20_000)
        file.write(bytes(4096))
    attempt_training(*KEEP, "--resume-from", "run/checkpoint-8", out="other").refused(
        "not a whole checkpoint"
    )
    assert "at step 4" in attempt_training(*KEEP, "--resume").ok().err
    Run("run").assert_like(whole, tolerance=0)


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)])
def test_a_run_resumes_after_its_model_has_moved(train, attempt_training, other_model, flags):
    whole = train(*KEEP, *flags, "--model", source := other_model(), out="whole")
    break_off(whole, 8)
    attempt_training(
        *KEEP, *flags, "--model", other_model("mistral", initializer_range=0.1), "--resume"
    ).refused("--model")
    changed = Path(shutil.copytree(source, "changed"), "config.json")
    changed.write_text(changed.read_text().replace("silu", "relu"))
    source = source.rename("away")
    attempt_training(*KEEP, *flags, "--model", "changed", "--resume").refused("--model")
    train(*KEEP, *flags, "--model", source.rename("moved"), "--resume").assert_like(whole, tolerance=0)


def test_torchs_failed_write_is_named(attempt_training, monkeypatch):
    import torch

    save = torch.save
    monkeypatch.setattr(torch, "save", lambda value, _: save(value, "/dev/full"))
    attempt_training("--max-steps", 1).refused("disk", "--resume")


@pytest.mark.parametrize(("weights", "converses"), [((1, 99), True), ((99, 1), False)])
def test_the_default_of_chat_or_code_follows_the_weights(train, make_shards, shards, weights, converses):
    chat = make_shards([{"prompt": f"{n}", "response": "b"} for n in range(30)], tokenizer=str(shards.path))
    final = train("--shards", chat, "--weight", weights[0], "--weight", weights[1], "--max-steps", 1).final
    assert json.loads((final / "codetune.json").read_text())["chat"] == converses


@pytest.mark.parametrize("flags", [(), thorough(("--zero", 2))])
def test_a_finished_run_that_is_extended_takes_its_next_step_on_the_new_curve(train, flags):
    train("--max-steps", 2, *flags)
    longer = train("--max-steps", 3, "--resume", "--keep-checkpoints", 9, *flags)
    unbroken = train("--max-steps", 3, *flags, out="unbroken")
    assert longer.series("learning_rate")[2] == unbroken.series("learning_rate")[2] > 0
    before, after = (longer.weights(f"checkpoint-{step}")["model.norm.weight"] for step in (2, 3))
    assert not before.equal(after)
