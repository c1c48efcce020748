"""Folders and runs of earlier releases, which every later one must open. Nothing in tests/released/ may change."""

import json
import shutil
from pathlib import Path

import pytest

from codetune.models.traits import read_traits
from codetune.preprocess.recipe import Recipe
from codetune.shards import inspect_folder
from codetune.spy import decode, encode
from codetune.spy.grammar import PLACEHOLDERS
from tests import tiny
from tests.train.conftest import Run, load, summed_loss

RELEASED = Path(__file__).parent / "released"
FOLDERS = ["spy-with-idioms", "fill-in-the-middle", "conversations", "repositories", "format-3"]


def scored_rows(folder):
    """The validation rows, with a mask that leaves out the names of repositories and files."""
    rows = folder.rows("validation")
    if not folder.manifest["settings"].get("repo_context"):
        return rows
    for row in rows:
        row["completion_mask"] = []
        is_in_a_name = False
        for token in row["input_ids"]:
            text = folder.tokenizer.decode([token], skip_special_tokens=False)
            is_control = text.startswith("<") and len(text) > 5
            row["completion_mask"].append(is_control or not is_in_a_name)
            if is_control or "\n" in text:
                is_in_a_name = text in ("<|repo_name|>", "<|file_sep|>")
    return rows


@pytest.mark.parametrize("name", FOLDERS)
def test_a_released_folder_opens_verifies_and_trains(codetune, name):
    folder, model = tiny.Folder(RELEASED / name), RELEASED / "model"
    codetune("verify", folder).ok()
    shown = json.loads(codetune("inspect", folder, "--json").ok().out)
    assert shown["settings"].items() >= folder.manifest["settings"].items()
    for field in ("format_version", "fingerprint", "documents", "splits", "files"):
        assert shown[field] == folder.manifest[field]
    assert "total" in codetune("inspect", folder, "--show", 9).ok().out
    codetune("remove", folder, "--hash", folder.kept[-1]["content_hash"], "--out", "fewer").ok()
    codetune(
        "train", "--shards", folder, "--model", model, "--out", "run", "--precision", "fp32", "--epochs", 1
    ).ok()
    run = Run("run")
    assert run.series("tokens")[-1] == folder.manifest["splits"]["train"]["tokens"]
    total, targets = summed_loss(load(run.final), scored_rows(folder))
    assert run.series("eval_loss")[-1] == pytest.approx(total.item() / targets, rel=1e-5)


def test_released_spy_means_the_same_and_its_placeholders_keep_their_order():
    folder = tiny.Folder(RELEASED / "spy-with-idioms")
    assert [encode(decode(text)) for text in folder.texts()] == folder.texts()
    released = [token for token in folder.manifest["tokenizer"]["added_tokens"] if token in PLACEHOLDERS]
    assert (len(released), released) == (74, list(PLACEHOLDERS)[:74])


def test_a_released_run_generates_and_resumes(codetune):
    run, model = Path(shutil.copytree(RELEASED / "run", "run")), (RELEASED / "model").resolve()
    assert "finished" in codetune("inspect", run).ok().out
    written = codetune("generate", "--model", run, "--prompt", "def f():", "--max-new-tokens", 3).ok().out
    assert written.startswith("def f():")

    file = run / "checkpoint-2/codetune_state.json"
    state = json.loads(file.read_text())
    state["identity"]["model"] = str(model)  # It lay elsewhere when the run was made.
    file.write_text(json.dumps(state))
    shutil.rmtree(run / "final")
    same = ("--precision", "fp32")  # Its length, batch and rate come from the checkpoint.
    arguments = ("--shards", RELEASED / "spy-with-idioms", "--model", model, "--out", run, "--log-every", 1)
    codetune("train", *arguments, *same, "--resume").ok()
    Run(run).assert_like(Run(RELEASED / "run"))


def test_a_run_with_checksums_resumes_and_its_added_fim_tokens_are_known(codetune):
    run = Path(shutil.copytree(RELEASED / "run-with-checksums", "run"))
    assert read_traits(run / "final").lacks_fim_training
    shutil.rmtree(run / "final")
    arguments = ("--shards", RELEASED / "repositories", "--model", RELEASED / "model", "--log-every", 1)
    codetune("train", *arguments, "--out", run, "--precision", "fp32", "--resume").ok()
    Run(run).assert_like(Run(RELEASED / "run-with-checksums"))


@pytest.mark.parametrize("release", ["2e1768c", "30212c6"])
def test_the_same_command_finds_a_released_folder_complete_and_explicit_settings_remake_it(codetune, release):
    folder = tiny.Folder(shutil.copytree(RELEASED / f"no-flags-{release}", "shards"))
    source = tiny.write_jsonl(
        "corpus.jsonl", [{"content": tiny.program(n), "path": f"{n}.py"} for n in range(24)]
    )
    command = ("preprocess", "--dataset", source, "--model", RELEASED / "model")
    assert "already complete" in codetune(*command, "--out", "shards").ok().err
    assert tiny.Folder("shards").manifest == folder.manifest
    codetune(
        *command, "--out", "again", "--spy", "--hold-out-by", "text", "--validation-fraction", 0.005
    ).ok()
    assert tiny.Folder("again").manifest["fingerprint"] == folder.manifest["fingerprint"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_an_older_manifest_is_read_with_every_setting(folder):
    assert inspect_folder(RELEASED / folder).settings.keys() >= Recipe.of({}).stored().keys()
