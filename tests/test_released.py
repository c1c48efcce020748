"""What every later version must keep. Nothing in tests/released/ may be changed; surface.txt may only grow."""

import dataclasses
import importlib
import inspect
import json
import shutil
from pathlib import Path

import pydantic
import pytest
import typer

from codetune import cli
from codetune.spy import decode, encode
from codetune.spy.grammar import PLACEHOLDERS
from tests import tiny
from tests.train.conftest import Run, load, summed_loss

RELEASED = Path(__file__).parent / "released"
FOLDERS = ["spy-with-idioms", "fill-in-the-middle", "conversations", "repositories"]
PACKAGES = ["", ".preprocess", ".shards", ".train", ".evaluate", ".report", ".spy", ".serve"]


def flags(command, name="codetune"):
    for parameter in command.params:
        default = "" if parameter.default is None else f" = {parameter.default}"
        yield f"{name} {' '.join(parameter.opts + parameter.secondary_opts)}{default}"
    for word, child in getattr(command, "commands", {}).items():
        yield from flags(child, f"{name} {word}")


def members(value):
    if inspect.isfunction(value):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            is_optional = parameter.default is not parameter.empty
            yield f"({'*' if parameter.kind == parameter.KEYWORD_ONLY else place}: {parameter.name}{'=' * is_optional})"
    elif dataclasses.is_dataclass(value):
        yield from (f".{field.name}" for field in dataclasses.fields(value))
    elif isinstance(value, type):
        is_model = issubclass(value, pydantic.BaseModel)
        yield from (
            f".{name}" for name in (value.model_fields if is_model else getattr(value, "_fields", ()))
        )


def surface():
    yield from flags(typer.main.get_command(cli.app))
    for package in (importlib.import_module(f"codetune{name}") for name in PACKAGES):
        for name in package.__all__:
            yield from (f"{package.__name__}.{name}{part}" for part in ["", *members(getattr(package, name))])


def test_the_flags_and_public_names_are_those_promised():
    promised, now = set((RELEASED / "surface.txt").read_text().splitlines()), set(surface())
    assert not promised - now, "These were released, and must stay."
    assert not now - promised, "Add these to surface.txt, if they are to be kept for good."


@pytest.mark.parametrize("name", FOLDERS)
def test_a_released_folder_opens_verifies_and_trains(codetune, name):
    folder, model = tiny.Folder(RELEASED / name), RELEASED / "model"
    codetune("verify", folder).ok()
    assert json.loads(codetune("inspect", folder, "--json").ok().out).items() >= folder.manifest.items()
    assert "total" in codetune("inspect", folder, "--show", 9).ok().out
    codetune("remove", folder, "--hash", folder.kept[-1]["content_hash"], "--out", "fewer").ok()
    codetune("train", "--shards", folder, "--model", model, "--out", "run", "--precision", "fp32").ok()
    run = Run("run")
    assert run.series("tokens")[-1] == folder.manifest["splits"]["train"]["tokens"]
    total, targets = summed_loss(load(run.final), folder.rows("validation"))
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
    same = ("--max-steps", 4, "--global-batch", 2, "--learning-rate", 0.01, "--precision", "fp32")
    arguments = ("--shards", RELEASED / "spy-with-idioms", "--model", model, "--out", run, "--log-every", 1)
    codetune("train", *arguments, *same, "--resume").ok()
    Run(run).assert_like(Run(RELEASED / "run"))
