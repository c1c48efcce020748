"""What newcomers get wrong, and what they are told."""

import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.shards.damage import SHARD, flip

TEXTS = [tiny.program(number) for number in range(5)]
RUN = Path(__file__).parents[1] / "released/run"


def test_a_folder_of_the_wrong_kind_is_called_what_it_is(codetune, attempt, shards, model):
    attempt(shards).refused("already a shard folder")
    attempt(TEXTS, "--model", shards).refused("a shard folder", "--tokenizer")
    codetune("generate", "--model", shards, "--prompt", "x").refused("a shard folder")
    Path("unfinished/.codetune").mkdir(parents=True)
    kinds = {
        "unfinished": "is unfinished",
        RUN: "a training run",
        model: "a model",
        shards.path / "train": "above",
    }
    for folder, words in kinds.items():
        codetune("train", "--shards", folder).refused(words)
    shutil.copytree(RUN, "run", ignore=shutil.ignore_patterns("final"))
    codetune("generate", "--model", "run", "--prompt", "x").refused("run/checkpoint-2", "--resume")


def test_running_again_names_what_changed_or_is_damaged(attempt, prepare):
    folder = prepare(TEXTS)
    attempt(TEXTS, "--spy").refused("made with --no-spy, and now has --spy")
    flip(folder.path / SHARD)
    attempt(TEXTS).refused(SHARD, "--overwrite")
    (folder.path / "manifest.json").write_text("{")
    attempt(TEXTS, "--overwrite").refused("manifest.json", "damaged", "Delete the folder")


def test_slips_in_a_value_are_named(codetune, attempt, shards):
    pairs = [{"prompt": "q" * 99, "completion": "a"}]
    attempt(pairs, "--seq-length", 8).refused("too_long 1", "--seq-length")
    attempt(pairs, "--template", "Q: {question} A: {answer}").refused("{prompt} once")
    attempt(TEXTS, "--validation-size", 99).refused("--validation-size")
    attempt(TEXTS, "--config", "none.toml").refused("No such file", code=2)
    codetune("copy", shards, "s3:/team").refused("one slash", code=2)


@pytest.mark.parametrize(("saved", "words"), [(True, "from run/checkpoint-2"), (False, "No checkpoint")])
def test_ctrl_c_says_what_is_kept(codetune, shards, monkeypatch, saved, words):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    if saved:
        shutil.copytree(RUN, "run")
    monkeypatch.setattr("codetune.cli.train.train", interrupted)
    outcome = codetune("train", "--shards", shards, "--out", "run")
    assert outcome.code == 130
    assert words in outcome.err
