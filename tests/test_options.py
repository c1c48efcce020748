"""What the settings of all commands share."""

import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from codetune import UsageError
from codetune.evaluate import EvaluateSettings, GenerateSettings
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.train import TrainSettings
from tests import tiny

TEXTS = [tiny.program(number) for number in range(5)]


@pytest.mark.parametrize("settings", [PreprocessSettings, TrainSettings, GenerateSettings, EvaluateSettings])
def test_the_table_of_idle_options_names_real_ones(settings):
    assert set(" ".join(settings.IDLE.values()).split()) <= {
        field.name for field in dataclasses.fields(settings)
    }


@pytest.mark.parametrize(
    ("flag", "usual", "other"), [("--fim-spm-rate", 0.5, 0.6), ("--too-long", "drop", "truncate")]
)
def test_an_option_that_cannot_act_warns_at_its_default_and_is_otherwise_an_error(
    attempt, flag, usual, other
):
    assert "Warning" not in attempt(TEXTS).ok().err
    assert attempt(TEXTS, flag, usual).ok().err.count(f"Warning: {flag} {usual} has no effect") == 1
    attempt(TEXTS, flag, other).refused(flag, "no effect", code=2)


@pytest.mark.parametrize(
    "values",
    [
        {"spy": "no"},
        {"overwrite": "false"},
        {"idioms": True},
        {"validation_size": 2.5},
        {"limit": "9"},
        {"dedup": None},
    ],
)
def test_python_refuses_a_value_that_would_give_a_wrong_result(values):
    with pytest.raises(UsageError, match="takes"):
        PreprocessSettings(dataset="a", out="b", **values)


def test_python_takes_numbers_and_truth_values_as_people_write_them(tokenizer):
    def made(**values):
        source = tiny.write_jsonl("a.jsonl", TEXTS)
        return preprocess(
            PreprocessSettings(dataset=source, out="out", model=str(tokenizer), overwrite=1, **values)
        )

    assert made(max_tokens=1e6, seq_length=64.0, spy=0) == made(max_tokens=10**6, seq_length=64, spy=False)


def without(file, part, name):
    content = json.loads(Path(file).read_text())
    del content[part][name]
    Path(file).write_text(json.dumps(content))


def test_a_setting_that_an_older_manifest_lacks_had_its_default(attempt):
    attempt(TEXTS).ok()
    without("out/manifest.json", "settings", "dedup")
    assert "already complete" in attempt(TEXTS).ok().err
    attempt(TEXTS, "--dedup", "near").refused("--dedup exact, and now has --dedup near")


def test_a_setting_that_an_older_checkpoint_lacks_had_its_default(codetune, shards):
    command = ("train", "--shards", shards, "--max-steps", 1, "--resume")
    codetune(*command).ok()
    without("checkpoints/checkpoint-1/codetune_state.json", "identity", "seed")
    without("checkpoints/checkpoint-1/codetune_state.json", "files", "codetune_checksums.json")
    codetune(*command, "--seed", 3).refused("--seed 0, and now has --seed 3")
    assert "Resuming" in codetune(*command).ok().err


def test_settings_are_copied_and_subclassed_as_plain_dataclasses_are(caplog):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(TrainSettings):
        def __post_init__(self):
            super().__post_init__()

    settings = Mine(shards="s", learning_rate=np.float64(1e-4), seed=np.int64(3), lora_rank=2, lora_alpha=1.5)
    assert Mine(**vars(settings)) == dataclasses.replace(settings) == copy.deepcopy(settings)
    assert dataclasses.replace(settings, compile=False).was_given("compile")
    EvaluateSettings(**dataclasses.asdict(EvaluateSettings(model="m", dataset="d")))
    assert not caplog.records
