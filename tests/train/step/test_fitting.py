"""The run fits itself to a stand-in card, and a dry run plans for one that is not here."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from codetune.train.distributed import gpus
from codetune.train.step.trials import Trials
from tests.conftest import run_process
from tests.train.conftest import BASE, Run, execution

pytestmark = pytest.mark.slow

STEPS = ("--max-steps", 3, "--global-batch", 12, "--no-compile")


@pytest.fixture
def card(monkeypatch):
    """Its memory is what autograd saves for the backward pass. Returns a function that sets its size."""
    saved, room, worst_pass = [0], [0], Trials.worst_pass

    def measured(trials, objective, rows):
        def keep(tensor):
            saved[0] += tensor.nbytes * (not isinstance(tensor, torch.nn.Parameter))
            if saved[0] > room[0]:
                raise torch.OutOfMemoryError
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            worst_pass(trials, objective, rows)

    monkeypatch.setattr(Trials, "worst_pass", measured)
    monkeypatch.setattr(gpus, "find_card", lambda: gpus.Card("Card", (7, 5), 10**9))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (room[0], room[0]))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: saved.__setitem__(0, 0))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: saved[0])
    return lambda size: room.__setitem__(0, size)


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)])
def test_the_card_decides_the_batch_and_not_the_result(train, attempt_training, card, flags):
    expected, found = train(*STEPS, *flags, "--batch-size", 2, out="given"), []
    for size in (10**8, 2_800_000, 1_000_000 - 500_000 * bool(flags)):
        card(size)
        notes = attempt_training(*STEPS, *flags, "--overwrite").ok().err
        found.append(notes.partition("Batches of ")[2].partition(";")[0])
        Run("run").assert_like(expected)
    assert found[0] == "12 rows fit"
    assert found[1] in ("2 rows fit", "3 rows fit", "4 rows fit", "6 rows fit")
    assert found[2].endswith("with gradient checkpointing")
    card(1000)
    attempt_training(*STEPS, *flags, "--overwrite").refused("Out of memory")


@pytest.mark.parametrize("rows", [1, 4])
def test_every_step_is_whole_whatever_batch_is_found(train, card, monkeypatch, rows):
    def run_out_of_memory(trials, objective, tried_rows):
        if tried_rows > rows:
            raise torch.OutOfMemoryError

    card(10**9)
    monkeypatch.setattr(Trials, "worst_pass", run_out_of_memory)
    train(*STEPS).assert_like(train(*STEPS, "--batch-size", 2, out="given"))


def test_flags_are_obeyed(attempt_training, card):
    assert "as 2 x 6" in attempt_training(*STEPS, "--batch-size", 2).ok().err


@pytest.mark.thorough
def test_deepspeed_follows_the_batch_that_was_found(train, shards):
    script = (
        "from codetune.train.distributed import gpus; from codetune.train.step import fitting; import os;"
        "gpus.find_card = lambda: gpus.Card('Card', (7, 5), 10**9);"
        "fitting._fits = lambda _, __, plan, ___: plan.batch_size <= 6 - 3 * int(os.environ['RANK']);"
        "from codetune.cli import main; main()"
    )
    Path("rank.py").write_text(script)
    launcher = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "rank.py",
    )
    flags = ("--shards", shards, "--out", "run", *BASE, *STEPS, "--zero", 2)
    run_process("train", *flags, command=launcher).ok()
    assert execution()["batch_size"] == 3
    Run("run").assert_like(train(*STEPS, out="one"))


@pytest.fixture
def plan(codetune, make_shards, tokenizer):
    shape = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
    }
    shutil.copytree(tokenizer, "7b")
    AutoConfig.for_model("qwen2", **shape, num_key_value_heads=4, vocab_size=152064).save_pretrained("7b")
    data = make_shards([f"x = {n}" for n in range(1700)], seq_length=4096, packing="none", model="7b")
    return lambda *flags: codetune("train", "--shards", data, "--model", "7b", "--dry-run", *flags)


@pytest.mark.parametrize(("card", "flags"), [("24GB", ()), ("12", ()), ("80GiB", ("--batch-size", 8))])
def test_each_way_that_a_dry_run_advises_fits(plan, card, flags):
    outcome = plan("--gpu-memory", card, *flags, "--json")
    outcome.refused("would not fit")
    verdict = json.loads(outcome.out)
    assert verdict["fits"] is False
    assert any("--quantize 4bit" in way for way in verdict["ways_to_fit"])
    for way in verdict["ways_to_fit"]:
        found = json.loads(
            plan("--gpu-memory", card, *flags, *shlex.split(way.partition(":")[0]), "--json").ok().out
        )
        assert (found["fits"], found["global_batch"]) == (True, verdict["global_batch"]), way


def test_a_dry_run_prints_its_verdict_and_rate(plan, attempt_training):
    outcome = plan("--gpu-memory", "24GB", "--lora-rank", 16).ok()
    assert all(words in outcome.out for words in ("It fits.", "0.0002", "Time", "Disk"))
    assert "bf16" in outcome.err
    plan("--gpu-memory", "large").refused("24GB", code=2)
    attempt_training("--gpu-memory", "24GB").refused("--dry-run", code=2)
