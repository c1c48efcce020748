"""`train --time`, on a clock that moves by a second for each step."""

import itertools
from types import SimpleNamespace

import pytest

from codetune.train import pacing
from tests.train.conftest import Run


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=itertools.count().__next__))


def test_a_run_that_is_too_slow_ends_in_time_at_the_end_of_its_schedule(learn, shards):
    run = Run(learn(shards, steps=100, time="20s", log_every=1).parent)
    rates = run.series("learning_rate")
    assert 19 <= len(rates) <= 20
    assert rates[3:] == sorted(rates[3:], reverse=True)
    assert rates[-1] < 0.02 * max(rates) < rates[-4]
    assert run.lines[-1].keys() >= {"eval_loss"}
    assert (run.final / "model.safetensors").exists()


def test_a_run_that_has_time_enough_is_as_one_without(learn, shards):
    timed, plain = (Run(learn(shards, steps=6, time=time, log_every=1).parent) for time in ("7s", None))
    timed.assert_like(plain)


def test_a_run_that_the_time_ended_is_finished_and_can_be_made_longer(codetune, shards):
    def steps_after(*flags):
        codetune("train", "--shards", shards, "--log-every", 1, "--resume", *flags).ok()
        return Run("checkpoints").lines[-1]["step"]

    ended = steps_after("--max-steps", 60, "--time", "6s")
    assert steps_after("--max-steps", 60, "--time", "6s") == steps_after() == ended < 7
    assert steps_after("--max-steps", 12) == 12
    rates = Run("checkpoints").series("learning_rate")[ended:]
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] > 0
