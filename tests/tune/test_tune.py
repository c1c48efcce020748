"""`codetune tune` to its end, on small checkouts and with tiny models."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from codetune.evaluate.typist import Typist
from codetune.models.files import find_model
from codetune.retrieval.checkout import list_code, read_code
from codetune.serve import pipeline as serve
from codetune.train import train
from codetune.train.trainer import ShardTrainer
from codetune.tune import choosing
from codetune.tune.rounds import trained_texts
from codetune.tune.splitting import split
from tests import tiny
from tests.conftest import thorough
from tests.evaluate.typing_by_hand import type_through_infill
from tests.serve.servers import serving
from tests.train.conftest import Run
from tests.tune.conftest import NEW, OLD, code, commit, result_of, trained

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")


def train_at_the_rate(monkeypatch, rate):
    def train_badly(settings, *more):
        return train(replace(settings, learning_rate=rate), *more)

    monkeypatch.setattr("codetune.tune.training.train", train_badly)


def served(codetune, monkeypatch, folder):
    """Return the completer that `codetune serve` makes of a folder."""
    answerers = []
    monkeypatch.setattr(serve, "make_app", lambda engine, key: answerers.append(engine.answerer))
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    codetune("serve", "--model", folder, "--port", 0).ok()
    return answerers[0].completer


def killed_at(monkeypatch, owner, name, call, run):
    """Return the outcome of a run in which a method's call of this number fails, and the count of its calls."""
    calls = []
    honest = getattr(owner, name)

    def dying(*arguments, **more):
        calls.append(name)
        if len(calls) == call:
            raise OSError(5, "Killed")
        return honest(*arguments, **more)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, dying)
        return run(), len(calls)


def test_the_verdicts_figures_are_those_of_its_lines_through_infill(
    project, tune, codetune, monkeypatch, model
):
    result = result_of(tune("--gaps", 35))
    assert [(cell["is_tuned"], cell["has_retrieval"]) for cell in result["cells"]] == [
        (False, False),
        (False, True),
        (True, True),
    ]
    assert trained("tuned/shards-1") == set(OLD)
    assert {row["repo"] for row in tiny.Folder("tuned/shards-1").kept} == {"project"}
    assert sorted(trained_texts(Path("tuned"), (1,))) == sorted(OLD.values())

    gaps = split(Path("project"), read_code(list_code(Path("project"), ())), [], 35, None).gaps
    reported = gaps[result["gaps_for_choosing"] :]
    assert len(reported) == result["gaps"]
    tiny.write_tree(OLD, "before")
    for cell in result["cells"]:
        asked = "tuned/run-1" if cell["is_tuned"] else model
        repo = "before" if cell["has_retrieval"] else None
        with serving(asked, repo=repo, min_confidence=cell["min_confidence"]) as client:
            assert type_through_infill(client, reported) == (cell["characters_saved"][0], cell["right"])
    assert result["cells"][1]["gain"][1] > 0
    assert result["best"] == result["cells"][1]
    assert served(codetune, monkeypatch, "tuned").policy.min_confidence == result["best"]["min_confidence"]
    assert "<mark>" in Path("tuned/verdict.html").read_text()


def test_a_kill_loses_no_finished_step_and_changes_no_figure(project, tune, codetune, monkeypatch):
    def figures(outcome):
        return [cell | {"wait": None} for cell in result_of(outcome)["cells"]]

    whole = figures(tune("--out", "whole"))
    assert killed_at(monkeypatch, ShardTrainer, "training_step", 2, tune)[0].code == 1
    codetune("serve", "--model", "tuned").refused("not finished")
    tune("--exclude", "old/m1*").refused("no --exclude", code=2)
    assert killed_at(monkeypatch, Typist, "type_gaps", 3, tune)[0].code == 1
    outcome, typed = killed_at(monkeypatch, Typist, "type_gaps", 0, tune)
    assert typed == len(result_of(outcome)["plan"]["held_out"]) - 2
    assert figures(outcome) == whole


@pytest.mark.parametrize("flags", [("--overwrite",), thorough(())])
def test_after_a_kill_a_deleted_file_is_not_trained_on(project, tune, monkeypatch, flags):
    assert killed_at(monkeypatch, ShardTrainer, "training_step", 1, tune)[0].code == 1
    Path("project/old/m1 [a].py").unlink()
    result = result_of(tune("--gaps", 16, *flags))
    assert result["gaps"] + result["gaps_for_choosing"] == 16
    assert [path.name for path in Path("tuned").glob("shards-*")] == ["shards-2"]
    assert trained("tuned/shards-2") == OLD.keys() - {"old/m1 [a].py"}


def test_each_round_has_a_fresh_test_and_trains_on_the_last(project, tune, monkeypatch):
    first = result_of(tune())
    assert result_of(tune()) == first
    assert killed_at(monkeypatch, Typist, "type_gaps", 1, lambda: tune("--gaps", 30))[0].code == 1
    larger = result_of(tune("--gaps", 30))
    assert "Only --gaps" in larger["plan"]["choices"]["training"]
    assert (larger["gaps"] + larger["gaps_for_choosing"], larger["run"]) == (30, "tuned/run-1")
    assert not Path("tuned/run-2").exists()

    later = {f"later/{number}.py": code(number, 2) for number in range(200, 205)}
    commit(later)
    with monkeypatch.context() as patch:
        train_at_the_rate(patch, 1.0)
        second = result_of(tune())
    assert (second["run"], trained("tuned/shards-2")) == ("tuned/run-1", set(NEW))
    assert set(second["plan"]["held_out"]) <= set(later)

    commit({f"last/{number}.py": code(number, 2) for number in range(300, 306)})
    third = result_of(tune())
    assert (third["run"], trained("tuned/shards-3")) == ("tuned/run-3", {*NEW, *later})

    tune("--overwrite", model="tuned/run-3").refused("--model lies in", code=2)
    tune(folder="project/old").refused("was made from", "--overwrite", code=2)
    shutil.rmtree("project/last")
    tune().refused("Too little", "stays as it is")
    tune("--out", "other", model="tuned/run-3").refused("was trained on")
    assert result_of(tune("--overwrite"))["run"] == "tuned/run-4"
    assert sorted(path.name for path in Path("tuned").glob("*-*")) == ["run-4", "shards-4"]


@pytest.mark.parametrize("quantize", ["4bit", thorough("none")])
def test_adapters_on_a_model_with_fim_are_tuned_scored_and_served(
    project, tune, codetune, monkeypatch, tmp_path, quantize
):
    tokenizer = tiny.save_tokenizer(tmp_path / "own", tiny.byte_level((tiny.EOS, *FIM)))
    model = tiny.save_model(tmp_path / "fim", tokenizer, "qwen2")
    monkeypatch.setattr(choosing, "usual_methods", lambda: [choosing.Method(16, quantize)])
    result = result_of(tune(model=model))
    _, with_repository, tuned = result["cells"]
    assert all(cell["sees_suffix"] for cell in result["cells"])
    assert tuned["bits_per_byte"] != with_repository["bits_per_byte"]
    assert (Run("tuned/run-1").final / "adapter").is_dir()
    assert tiny.Folder("tuned/shards-1").manifest["settings"]["fim_rate"] > 0
    assert served(codetune, monkeypatch, "tuned").takes_suffix
    commit({f"later/{number}.py": code(number, 2) for number in range(200, 205)})
    tune(model=model).ok()
    assert trained("tuned/shards-2") == set(NEW)


def test_a_stages_error_advises_no_flag_that_tune_lacks(project, tune, monkeypatch):
    train_at_the_rate(monkeypatch, 1e30)
    outcome = tune()
    outcome.refused("not finite")
    assert "--learning-rate" not in outcome.err


def test_a_folder_of_the_first_release_serves_and_is_updated(codetune, monkeypatch):
    subprocess.run([sys.executable, TESTS / "cases/made_up_checkout.py", "project", "26"], check=True)
    shutil.copytree(TESTS / "released/model", "model")
    rounds = Path(shutil.copytree(TESTS / "released/tuned-91d2ec3", "tuned"), "rounds.json")
    (stored,) = json.loads(rounds.read_text())
    stored["folder"] = str(Path("project").resolve())  # Both lay elsewhere when the folder was made.
    stored["plan"]["model"] = find_model("model").id
    rounds.write_text(json.dumps([stored]))
    completer = served(codetune, monkeypatch, "tuned")
    assert (completer.generator.files.id, completer.policy.retrieval_tokens) == (
        find_model("tuned/run-1").id,
        256,
    )

    commit({f"pkg/later{number}.py": code(number, 2) for number in range(6)})
    result = result_of(codetune("tune", "project", "--gaps", 20, "--json"))
    assert {"pkg/m21.py"} <= trained("tuned/shards-2") <= set(stored["plan"]["held_out"])
    assert set(result["plan"]["held_out"]).isdisjoint(
        [*stored["plan"]["training"], *trained("tuned/shards-2")]
    )
    rounds.write_text(json.dumps(json.loads(rounds.read_text()) | {"format_version": 3}))
    codetune("tune", "project").refused("later release")
