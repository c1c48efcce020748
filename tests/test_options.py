"""What the settings of all commands share."""

import copy
import dataclasses

import numpy as np
import pytest

from codetune import UsageError
from codetune.evaluate import EvaluateSettings
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.train import TrainSettings
from tests import tiny

TEXTS = [tiny.program(number) for number in range(5)]


@pytest.mark.parametrize(
    ("flag", "usual", "other"), [("--fim-spm-rate", 0.5, 0.6), ("--too-long", "drop", "truncate")]
)
def test_an_option_that_cannot_act_is_an_error_unless_it_asks_for_the_default(attempt, flag, usual, other):
    attempt(TEXTS, flag, usual).ok()
    attempt(TEXTS, flag, other).refused(flag, "no effect", code=2)


@pytest.mark.parametrize(
    "values",
    [
        {"spy": "no"},
        {"spy": "yes"},
        {"overwrite": "false"},
        {"idioms": True},
        {"validation_size": 2.5},
        {"limit": "9"},
        {"dedup": "all"},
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


def test_settings_are_copied_and_subclassed_as_plain_dataclasses_are(caplog):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(TrainSettings):
        def __post_init__(self):
            super().__post_init__()

    settings = Mine(shards="s", learning_rate=np.float64(1e-4), seed=np.int64(3), lora_rank=2, lora_alpha=1.5)
    assert Mine(**vars(settings)) == dataclasses.replace(settings) == copy.deepcopy(settings)
    assert dataclasses.replace(settings, compile=False) != settings
    EvaluateSettings(**dataclasses.asdict(EvaluateSettings(model="m", dataset="d")))
    assert not caplog.records
