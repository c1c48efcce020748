import functools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny

# Every step is logged, in fp32, at a rate that moves a tiny model.
BASE = ("--precision", "fp32", "--log-every", 1, "--learning-rate", 1e-3, "--global-batch", 4)
FROZEN = ("--learning-rate", 0, "--max-steps", 1)


class Run:
    def __init__(self, path):
        self.path = Path(path).absolute()
        self.lines = [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]
        self.final = self.path / "final"

    def series(self, name):
        return [line[name] for line in self.lines if name in line]

    def weights(self, folder="final"):
        return load_file(self.path / folder / "model.safetensors")

    def assert_like(self, other, tolerance=1e-4):
        assert self.series("step") == other.series("step")
        assert self.series("tokens") == other.series("tokens")
        for name in ("loss", "grad_norm", "learning_rate", "eval_loss"):
            assert self.series(name) == pytest.approx(other.series(name), rel=tolerance, abs=1e-12), name
        theirs = other.weights()
        ours = self.weights()
        for weights in (ours, theirs):  # ZeRO-3 saves a tied head under both of its names.
            if "model.embed_tokens.weight" in weights:
                weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.fixture
def attempt_training(codetune, shards):
    def run(*flags, out="run", data=shards, base=BASE):
        has_length = {"--epochs", "--max-steps"} & {*map(str, flags), *base}
        length = () if has_length else ("--epochs", 1)
        return codetune("train", "--shards", data, "--out", out, *base, *length, *flags)

    return run


@pytest.fixture
def train(attempt_training):
    def run(*flags, out="run", **more):
        attempt_training(*flags, out=out, **more).ok()
        return Run(out)

    return run


@pytest.fixture
def other_model(tmp_path, tokenizer):
    return lambda kind="llama", **changes: tiny.save_model(tmp_path / kind, tokenizer, kind, **changes)


def pieces_of(row):
    """A row's pieces as (ids, labels), by the format's documentation alone."""
    start = 0
    for length in row["seq_lengths"]:
        ids = torch.tensor([row["input_ids"][start : start + length]])
        mask = torch.tensor([row.get("completion_mask", [True] * 9999)[start : start + length]])
        yield ids, ids.masked_fill(~mask, -100)
        start += length


def summed_loss(model, rows):
    """The model's own loss on each piece alone, and the number of targets."""
    total, targets = 0, 0
    for ids, labels in (piece for row in rows for piece in pieces_of(row)):
        if count := int((labels[:, 1:] != -100).sum()):
            total, targets = total + model(input_ids=ids, labels=labels).loss * count, targets + count
    return total, targets


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def traced_only(monkeypatch):
    """torch.compile traces forward and backward as usual, but builds no kernels, which takes most of a minute."""
    from codetune.train.step import loss

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    loss._compiled_cross_entropy.cache_clear()
    yield
    loss._compiled_cross_entropy.cache_clear()


def execution(out="run"):
    """What the probe chose, as the run's last checkpoint has it."""
    states = [json.loads(path.read_text()) for path in Path(out).glob("checkpoint-*/codetune_state.json")]
    return max(states, key=lambda state: state["step"])["execution"]
