"""What `train` and `evaluate` choose when no flag does, and what a dry run foresees."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from codetune.models.traits import read_traits
from codetune.train import TrainSettings, train
from tests import tiny
from tests.train.conftest import Run

TEXTS = [tiny.program(number, 1) for number in range(30)]


def planned(shards, **settings):
    return train(TrainSettings(shards=str(shards), dry_run=True, **settings))


@pytest.mark.parametrize(
    ("rows", "devices", "global_batch", "steps"),
    [
        (10, 1, 1, 30),
        (10, 8, 8, 6),
        (60, 8, 8, 8),
        (60, 1, 1, 60),
        (450, 1, 4, 113),
        (450, 8, 8, 57),
        (2000, 1, 16, 125),
    ],
)
def test_a_small_corpus_gets_enough_steps(make_shards, rows, devices, global_batch, steps):
    texts = [f"x = {number}" for number in range(rows)]
    folder = make_shards(texts, packing="none", validation_size=None, validation_fraction=0)
    plan = planned(folder, devices=devices, gpu_memory="80GB")
    assert (plan.global_batch, plan.steps) == (global_batch, steps)
    assert plan.choices.keys() == {"global_batch", "epochs", "learning_rate"}


@pytest.mark.parametrize(("width", "rate"), [(32, 5e-5), (576, 3e-5), (3584, 4.8e-6)])
def test_a_wider_model_gets_a_lower_rate(shards, tokenizer, width, rate):
    shutil.copytree(tokenizer, "wide")
    AutoConfig.for_model("qwen2", hidden_size=width, num_hidden_layers=1).save_pretrained("wide")
    assert planned(shards, model="wide", gpu_memory="80GB").learning_rate == rate


def test_equal_settings_make_equal_plans(shards):
    settings = TrainSettings(shards=str(shards), dry_run=True, gpu_memory="24GB", global_batch=8)
    assert train(dataclasses.replace(settings, seed=0)) == train(settings)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choices_when_the_rules_change(codetune, make_shards, monkeypatch):
    command = ("train", "--shards", make_shards(TEXTS[:6]), "--log-every", 1, "--save-every", 2)
    codetune(*command, "--keep-checkpoints", 99, "--out", "whole").ok()
    monkeypatch.setattr("codetune.train.resolve._MEASURED_RATE", 0.5)
    monkeypatch.setattr("codetune.train.resolve._WANTED_STEPS", 0)
    monkeypatch.setattr("codetune.train.resolve._MOST_EPOCHS", 1)
    told = codetune(*command, "--resume-from", "whole/checkpoint-2", "--out", "resumed").ok().err
    Run("resumed").assert_like(Run("whole"))
    state = json.loads(Path("whole/checkpoint-2/codetune_state.json").read_text())
    assert len(state["choices"]) == 3
    assert all(line in told for line in state["choices"].values())


def test_a_dry_run_foresees_the_disk(shards, tokenizer):
    model = tiny.save_model(Path("larger"), tokenizer, hidden_size=256, intermediate_size=512)
    settings = {"model": str(model), "max_steps": 2, "save_every": 1}
    expected = planned(shards, **settings)
    train(TrainSettings(shards=str(shards), **settings))
    written = sum(path.stat().st_size for path in Path("checkpoints").rglob("*") if path.is_file())
    assert expected.disk == pytest.approx(written, rel=0.03)
    assert expected.seconds > 0


@pytest.mark.parametrize(("limit", "words"), [("ram_bytes", "of RAM"), ("free_disk", "free")])
def test_a_dry_run_fails_where_the_run_would_not_fit(codetune, shards, monkeypatch, limit, words):
    monkeypatch.setattr(f"codetune.train.dry_run.{limit}", lambda *arguments: 1000)
    outcome = codetune("train", "--shards", shards, "--dry-run")
    outcome.refused("would not fit")
    assert words in outcome.out


def test_three_commands_with_no_flags_show_a_gain(codetune, model):
    tiny.write_tree({f"src/m{n}.ts": f"export const size{n} = {n};\n" * 9 for n in range(20)})
    codetune("preprocess", "--dataset", "src", "--out", "shards", "--model", model, "--seq-length", 256).ok()
    told = codetune("train", "--shards", "shards").ok().out
    assert "export function" in told
    assert "def main" not in told + Path("checkpoints/final/README.md").read_text()
    base, tuned = json.loads(codetune("evaluate", "--json").ok().out)
    assert (base["model"], tuned["model"]) == (str(model), "checkpoints")
    assert tuned["bits_per_byte"] < base["bits_per_byte"]
    shutil.move("shards", "moved")
    codetune("evaluate").refused("moved", "--dataset")
    shutil.rmtree("checkpoints")
    codetune("evaluate").refused("--model", code=2)


@pytest.mark.slow
def test_the_suffix_is_sent_only_to_a_model_that_has_learned_fim(
    codetune, make_shards, learn, tmp_path, monkeypatch
):
    def sees_suffix(model, *flags):
        gaps = ("--benchmark", "completion", "--dataset", added, "--limit", 1, "--max-new-tokens", 1)
        outcome = codetune("evaluate", "--model", model, *gaps, "--overwrite", "--json", *flags)
        return json.loads(outcome.ok().out)[0]["sees_suffix"]

    added = make_shards(TEXTS, fim_rate=1)
    first = learn(added, steps=1)
    assert (sees_suffix(first), sees_suffix(first, "--suffix")) == (False, True)

    second = learn(added, steps=1, model=str(first))
    trained = Run(first.parent).series("tokens")[-1]
    assert [read_traits(final).fim_training for final in (first, second)] == [trained, 2 * trained]
    monkeypatch.setattr("codetune.models.traits.FIM_LEARNED_FROM", 2 * trained)
    assert (sees_suffix(first), sees_suffix(second)) == (False, True)

    special = (tiny.EOS, "<fim_prefix>", "<fim_middle>", "<fim_suffix>")
    native = tiny.save_model(
        tmp_path / "native", tiny.save_tokenizer(tmp_path / "t", tiny.byte_level(special))
    )
    tuned = learn(make_shards(TEXTS, model=str(native)), steps=1)
    assert (sees_suffix(tuned), sees_suffix(tuned, "--no-suffix")) == (True, False)


def test_a_deepspeed_file_may_state_the_usual_batch(shards):
    Path("ds.json").write_text(json.dumps({"train_batch_size": 16, "gradient_accumulation_steps": 8}))
    assert planned(shards, deepspeed=Path("ds.json"), precision="fp32").global_batch == 16


def test_a_run_names_the_devices_that_can_resume_it(codetune, shards):
    codetune("train", "--shards", shards, "--max-steps", 1).ok()
    codetune("train", "--shards", shards, "--resume", "--devices", 2, "--dry-run").refused(
        "--devices: 1.", code=2
    )


def test_more_cards_are_advised_where_the_batch_is_automatic(shards, tokenizer):
    shutil.copytree(tokenizer, "large")
    AutoConfig.for_model(
        "qwen2", hidden_size=3584, intermediate_size=18944, num_hidden_layers=28
    ).save_pretrained("large")
    ways = planned(shards, model="large", gpu_memory="80GB").ways_to_fit
    assert any(way.startswith("--devices") for way in ways)
    # DeepSpeed's start holds the weights twice, and pinned buffers are rounded up.
    offloaded = planned(shards, model="large", gpu_memory="24GB", offload=True)
    assert not offloaded.fits
    assert offloaded.memory_per_device > 4 * 7.6e9
    assert offloaded.offload_ram > 20 * 7.6e9
