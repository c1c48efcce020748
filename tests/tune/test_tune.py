"""`codetune tune` on small checkouts, with a tiny model."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from codetune.evaluate.completion import Check, GapFiller
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from codetune.serve import pipeline as serving
from codetune.sources.checkouts import history_of
from codetune.train.distributed import gpus
from codetune.train.trainer import ShardTrainer
from codetune.tune import Cell, choosing, scoring, verdict
from tests import tiny
from tests.train.conftest import Run

NEW = {f"new/n{number}.py": tiny.program(100 + number, 3) for number in range(4)}


def commit(files, folder="project"):
    tiny.write_tree(files, folder)
    tiny.git(folder, "add", "--all")
    tiny.git(folder, "commit", "--quiet", "--message", "Change")


@pytest.fixture
def project():
    tiny.git("project", "init", "--quiet")
    commit({f"old/m{number} [a].py": tiny.program(number, 3) for number in range(20)})
    commit(NEW)


@pytest.fixture
def tune(codetune, model, monkeypatch):
    monkeypatch.setattr(scoring, "_GREEDY", Sampling(max_new_tokens=8))  # The tiny model never ends a line.

    def run(*flags, folder="project", model=model):
        return codetune("tune", folder, "--model", model, "--gaps", 12, "--json", *flags)

    return run


def result_of(outcome):
    return json.loads(outcome.ok().out)


def plan_of(tune, *flags, **more):
    return result_of(tune("--dry-run", *flags, **more))["plan"]


def trained(shards):
    return {row["path"] for row in tiny.Folder(shards).kept if row["split"] == "train"}


def test_the_test_is_what_the_newest_commits_added_and_not_what_they_moved(project, tune):
    tiny.git("project", "mv", "new/n0.py", "new/renamed.py")
    tiny.git("project", "mv", "old/m1 [a].py", "old/moved.py")
    commit({"old/m2 [a].py": NEW["new/n1.py"] + "x = 1\n", "old/m3 [a].py": tiny.program(50, 3)})
    plan = plan_of(tune)
    assert (plan["held_out_by"], set(plan["held_out"])) == (
        "commit",
        {"new/renamed.py", *NEW} - {"new/n0.py"},
    )
    assert set(plan["training"][:2]) == {"old/moved.py", "old/m3 [a].py"}
    assert len(plan["training"]) == 19
    assert "old/m2 [a].py" not in plan["training"]
    assert not Path("tuned").exists()
    assert history_of(Path("project/new")).added == dict.fromkeys(
        ["renamed.py", "n1.py", "n2.py", "n3.py"], 1
    )


@pytest.mark.parametrize("kind", ["shallow", "no git", "no commit"])
def test_without_history_the_test_is_drawn_by_file(project, tune, kind):
    tiny.git(".", "clone", "--quiet", "--depth", "1", Path("project").absolute().as_uri(), "copy")
    if kind != "shallow":
        shutil.rmtree("copy/.git")
    if kind == "no commit":
        tiny.git("copy", "init", "--quiet")
    plan = plan_of(tune, folder="copy")
    assert (plan["held_out_by"], len(plan["held_out"]), len(plan["training"])) == ("file", 4, 20)


def test_what_cannot_be_tuned_is_refused_and_leaves_nothing(project, tune):
    Path("empty").mkdir()
    tiny.write_tree({"small/a.py": tiny.program(1), "small/b.py": tiny.program(2), "mine/notes.txt": "Keep."})
    tune(folder="empty").refused("empty", "no source code")
    tune(folder="missing").refused("missing", "not a folder")
    tune(folder="small").refused("too little code", "--repo small")
    tune("--time", "30s").refused("too short", "at least", code=2)
    tune("--time", "soon").refused("20m", code=2)
    tune("--out", "mine", "--overwrite").refused("other files")
    assert not Path("tuned").exists()


@pytest.mark.parametrize(
    ("card", "memory", "size", "rank", "quantize"),
    [
        ("NVIDIA H100 80GB HBM3", 80, "7B", 16, "none"),
        ("NVIDIA GeForce RTX 4090", 16, "7B", 16, "4bit"),
        ("Tesla T4", 15, "1.5B", 16, "none"),
    ],
)
def test_a_gpu_gets_the_largest_model_that_trains_and_is_quick(
    project, codetune, tokenizer, monkeypatch, card, memory, size, rank, quantize
):
    from transformers import Qwen2Config

    shapes = {"7B": (3584, 18944, 28, 28, 4), "1.5B": (1536, 8960, 28, 12, 2), "0.5B": (896, 4864, 24, 14, 2)}
    names = [
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    ]
    for name, shape in shapes.items():
        folder = shutil.copytree(tokenizer, f"Qwen/Qwen2.5-Coder-{name}")
        Qwen2Config(vocab_size=152_064, **dict(zip(names, shape, strict=True))).save_pretrained(folder)
    monkeypatch.setattr(choosing, "has_gpu", lambda: True)
    monkeypatch.setattr(gpus, "find_card", lambda: gpus.Card(card, (9, 0), memory * 2**30))
    monkeypatch.setattr(gpus, "why_unusable", lambda card: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("codetune.train.distributed.hardware.has_native_bf16", lambda gpu: True)
    monkeypatch.setattr("codetune.train.dry_run._free_disk", lambda out: 10**12)
    plan = result_of(codetune("tune", "project", "--dry-run", "--json"))["plan"]
    assert (Path(plan["model"]).name, plan["lora_rank"], plan["quantize"]) == (
        f"Qwen2.5-Coder-{size}",
        rank,
        quantize,
    )


@pytest.mark.slow
def test_a_short_time_trains_the_newest_code_to_the_end_of_its_schedule(project, tune, monkeypatch):
    commit({"old/m7 [a].py": tiny.program(70, 3)})
    monkeypatch.setattr("codetune.train.dry_run._cpu_speed", lambda dtype: 1e7)
    result = result_of(tune("--time", "270s"))
    plan = result["plan"]
    assert plan["training"][0] == "old/m7 [a].py"
    assert trained("tuned/shards-1") == set(plan["training"])
    assert 1 < len(plan["training"]) < 20
    run = Run("tuned/run-1")
    assert run.series("tokens")[-1] <= 1.1 * plan["tokens"]
    assert plan["seconds"] <= 270
    assert run.series("learning_rate")[-1] < 0.2 * max(run.series("learning_rate"))


@pytest.mark.slow
def test_it_ends_in_a_verdict_that_serve_takes_up_and_survives_kills(
    project, tune, codetune, monkeypatch, model
):
    whole = result_of(tune("--out", "whole"))
    assert [(cell["is_tuned"], cell["has_retrieval"]) for cell in whole["cells"]] == [
        (False, False),
        (False, True),
        (True, False),
        (True, True),
    ]
    assert whole["cells"][2]["bits_per_byte"][0] < whole["cells"][0]["bits_per_byte"][0]
    assert whole["best"] == min(whole["cells"], key=lambda cell: cell["bits_per_byte"][0])
    assert len(trained("whole/shards-1")) == 20
    assert trained("whole/shards-1").isdisjoint(NEW)
    codetune("verify", "whole/shards-1").ok()

    engines = []
    monkeypatch.setattr(serving, "make_app", lambda engine, key: engines.append(engine.answerer))
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    codetune(*whole["serve_command"].split()[1:], "--port", 0).ok()
    assert engines[0].completer.generator.files.id == str(Path("whole/run-1/final").absolute())
    assert (engines[0]._checkout is not None) == whole["best"]["has_retrieval"]

    def killed_at(owner, name, call):
        calls = iter(range(1, 10**6))
        honest = getattr(owner, name)

        def dying(*arguments, **more):
            if next(calls) == call:
                raise OSError(5, "Killed")
            return honest(*arguments, **more)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, dying)
            outcome = tune()
        return outcome, next(calls) - 1

    monkeypatch.setattr("codetune.tune.pipeline._SECONDS_BETWEEN_CHECKPOINTS", 1e-9)
    monkeypatch.setattr("codetune.tune.pipeline._SHARE_FOR_SAVING", 1e9)
    assert killed_at(ShardTrainer, "training_step", 5)[0].code == 1
    codetune("serve", "--model", "tuned").refused("not finished")
    tune("--exclude", "old/m1*").refused("no --exclude", code=2)
    assert killed_at(GapFiller, "check", 30)[0].code == 1
    outcome, checks = killed_at(GapFiller, "check", 0)
    assert checks == 24
    assert result_of(outcome)["cells"] == whole["cells"]


@pytest.mark.slow
def test_new_commits_are_trained_on_top_and_kept_only_if_they_score_as_well(
    project, tune, monkeypatch, tmp_path
):
    first = result_of(tune())
    assert result_of(tune()) == first
    commit({"new/n0.py": tiny.program(60, 3)})  # Held out, so there is still nothing to train on.
    assert result_of(tune()) == first
    tiny.git("project", "mv", "new/n1.py", "moved.py")
    commit({"moved.py": NEW["new/n1.py"] + "x = 1\n"})
    assert result_of(tune()) == first

    commit(
        {"old/m1 [a].py": tiny.program(61, 3), "later.py": tiny.program(62, 3), "copy.py": NEW["new/n2.py"]}
    )
    searched = set()
    honest = scoring.Scorer.__init__

    def watched(scorer, gaps, *more):
        searched.update(file.path for gap in gaps for file in gap.repository)
        honest(scorer, gaps, *more)

    monkeypatch.setattr(scoring.Scorer, "__init__", watched)
    with monkeypatch.context() as patch:
        patch.setattr("codetune.train.resolve._choose_learning_rate", lambda *_: (1.0, "Ruinous."))
        assert result_of(tune())["run"] == "tuned/run-1"
    assert trained("tuned/shards-2") == {"old/m1 [a].py", "later.py"}
    assert tiny.Folder("tuned/shards-2").manifest["previous"] == [
        tiny.Folder("tuned/shards-1").manifest["fingerprint"]
    ]
    assert searched
    assert searched.isdisjoint({"copy.py", "moved.py", *NEW})

    commit({"last.py": tiny.program(63, 3)})
    assert result_of(tune())["run"] == "tuned/run-3"
    assert trained("tuned/shards-3") == {"old/m1 [a].py", "later.py", "last.py"}
    assert find_model("tuned").id == str(Path("tuned/run-3/final").absolute())

    commit({"old/m1 [a].py": tiny.program(1, 3)})  # As it was in the first round.
    assert result_of(tune())["run"] == "tuned/run-3"

    tune("--overwrite", model="tuned").refused("--model lies in", code=2)
    tune("--out", "other", model="tuned").refused("was trained on")
    tune(folder="project/old").refused("was made from", "--overwrite", code=2)
    assert result_of(tune("--overwrite"))["run"] == "tuned/run-4"
    assert sorted(path.name for path in Path("tuned").glob("*-*")) == ["run-4", "shards-4"]


@pytest.mark.slow
def test_a_model_with_fim_is_scored_with_and_without_the_suffix(project, tune, tmp_path):
    special = (
        tiny.EOS,
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|repo_name|>",
        "<|file_sep|>",
    )
    model = tiny.save_model(tmp_path / "fim", tiny.save_tokenizer(tmp_path / "own", tiny.byte_level(special)))
    cells = result_of(tune(model=model))["cells"]
    assert len({(cell["is_tuned"], cell["has_retrieval"], cell["sees_suffix"]) for cell in cells}) == 8
    assert len({cell["bits_per_byte"][0] for cell in cells}) > 4
    alone = [cell for cell in cells if not (cell["is_tuned"] or cell["has_retrieval"])]
    assert [cell["bits_saved"][0] for cell in alone] == [0, 0]


def cell(is_tuned, gain, saved):
    figures = {"exact_match": (0.1 + gain[0], 0, 1), "bits_per_byte": (1, 0, 2)}
    return Cell(
        is_tuned=is_tuned,
        has_retrieval=True,
        sees_suffix=False,
        exact_match_gain=gain,
        bits_saved=saved,
        **figures,
    )


def test_the_sentence_claims_no_more_than_the_intervals():
    sure, unsure = (0.05, 0.01, 0.09), (0.05, -0.01, 0.11)
    baseline = cell(False, (0, 0, 0), (0, 0, 0))
    assert "untuned model with retrieval is better" in verdict.sentence(cell(False, sure, unsure), baseline)
    assert "exact completions is not sure" in verdict.sentence(cell(True, unsure, sure), baseline)
    assert "its gain is not sure" in verdict.sentence(cell(True, unsure, unsure), baseline)
    assert verdict.sentence(baseline, baseline).startswith("Neither")


@pytest.mark.parametrize(("counts", "winner"), [((10, 21, 20), 2), ((10, 60, 20), 1), ((10, 11, 9), 1)])
def test_the_fewest_bits_win_unless_exact_match_speaks_against_them(counts, winner):
    gaps = [SimpleNamespace(file=number % 10) for number in range(100)]
    checks = {way: [Check(gap < count, 9 - way) for gap in range(100)] for way, count in enumerate(counts)}
    assert verdict.best_of(checks, gaps) == winner
