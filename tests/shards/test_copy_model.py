import shutil
from pathlib import Path

import pytest

from codetune import CodetuneError
from codetune.shards import copy_model
from tests.conftest import run_process
from tests.hub import running_hub


@pytest.fixture(scope="module")
def final(shards, learn):
    return learn(shards, steps=1, lora_rank=2)


@pytest.fixture
def other(final):
    """Without an adapter, and with other weights of the same size."""
    folder = Path(shutil.copytree(final, "other", ignore=shutil.ignore_patterns("adapter")))
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    return folder


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


@pytest.mark.slow
def test_a_run_gives_its_final_model_and_replaces_another_only_if_asked(codetune, final, other):
    assert "a model of" in codetune("copy", final.parent, "there").ok().out
    assert files("there") == files(final)
    codetune("copy", final, "there").ok()
    codetune("copy", other, "there").refused("--overwrite")
    assert files("there") == files(final)
    Path("there/notes.py").write_text("mine = 1")
    codetune("copy", other, "there", "--overwrite").ok()
    assert files("there") == files(other) | {"notes.py": b"mine = 1"}


def test_other_files_stay_behind_and_are_named(codetune, other):
    own = files(other)
    for name in ("LICENSE", "upload.py"):
        (other / name).write_text("mine")
    assert "not copied: LICENSE, upload.py" in codetune("copy", other, "there").ok().err
    assert files("there") == own


def test_a_copy_that_was_cut_short_leaves_the_old_model_and_is_carried_on(final, other):
    def stop(progress):
        if progress.phase == "Copying" and progress.done == 1:
            raise KeyboardInterrupt

    copy_model(final, "there")
    with pytest.raises(KeyboardInterrupt):
        copy_model(other, "there", overwrite=True, on_progress=stop)
    assert files("there").items() > files(final).items()
    copy_model(other, "there", overwrite=True)
    assert files("there") == files(other)


def test_a_second_copy_into_one_folder_is_refused(final, other):
    refusals = []

    def interfere(progress):
        with pytest.raises(CodetuneError, match="Another run is writing") as refusal:
            copy_model(other, "there", overwrite=True)
        refusals.append(refusal)

    copy_model(final, "there", on_progress=interfere)
    assert refusals
    assert files("there") == files(final)


def test_a_cut_tokenizer_replaces_nothing(codetune, final, other):
    copy_model(final, "there")
    (other / "tokenizer.json").write_bytes((final / "tokenizer.json").read_bytes()[:-9])
    codetune("copy", other, "there", "--overwrite").refused("tokenizer.json is cut short")
    assert files("there") == files(final)


def test_a_gguf_is_never_deleted_and_never_taken_for_the_new_models(final, other):
    copy_model(final, "there")
    Path("there/model.gguf").write_bytes(b"mine")
    copy_model(final, "there", overwrite=True)
    assert files("there") == files(final) | {"model.gguf": b"mine"}
    copy_model(other, "there", overwrite=True)
    assert files("there") == files(other) | {"model.gguf.old1": b"mine"}


def test_what_is_unfinished_or_someone_elses_is_refused(codetune, final, other, own_shards):
    before = files(own_shards)
    codetune("copy", final, own_shards, "--overwrite").refused("README.md", "in the way")
    assert files(own_shards) == before
    codetune("copy", final.parent, final, "--overwrite").refused("both", code=2)
    codetune("copy", final, "hf://datasets/team/tuned").refused("hf://OWNER/NAME", code=2)
    shutil.copytree(final.parent, "run", ignore=shutil.ignore_patterns("final"))
    codetune("copy", "run", "there").refused("--resume")
    codetune("copy", "run/checkpoint-1", "there").refused("checkpoint")
    codetune("copy", final, "run").refused("is a run")
    codetune("copy", final, "run/checkpoint-1", "--overwrite").refused("checkpoint")
    (other / "model.safetensors").write_bytes((final / "model.safetensors").read_bytes()[:-1])
    codetune("copy", other, "there").refused("model.safetensors is cut short")
    (other / "tokenizer.json").unlink()
    codetune("copy", other, "there").refused("tokenizer.json is missing")
    (other / "model.safetensors").rename(other / "model-00001-of-00002.safetensors")
    with pytest.raises(CodetuneError, match="safetensors is missing"):
        copy_model(other, "there")


@pytest.mark.slow
def test_a_model_goes_to_s3_and_back(codetune, s3, final, other):
    codetune("copy", final.parent, "s3://team/tuned").ok()
    codetune("copy", other, "s3://team/tuned").refused("--overwrite")
    codetune("copy", other, "s3://team/tuned", "--overwrite").ok()
    codetune("copy", "s3://team/tuned", "back").ok()
    assert files("back") == files(other)


@pytest.mark.slow
def test_the_hub_gets_a_private_model_in_one_commit(final, other, tmp_path):
    with running_hub(tmp_path / "home") as hub:
        for _ in range(2):
            run_process("copy", final.parent, "hf://team/tuned", env=hub.env).ok()
        repo = hub.repos["models/team/tuned"]
        assert (repo.private, repo.files, len(hub.commits)) == (True, files(final), 1)
        run_process("copy", other, "hf://team/tuned", "--overwrite", env=hub.env).ok()
        assert (repo.files, len(hub.commits)) == (files(other), 2)
        repo.private = False
        run_process("copy", final, "hf://team/tuned", "--overwrite", env=hub.env).refused("--public")
        run_process("copy", "hf://team/tuned", "back", env=hub.env).ok()
        assert files("back") == files(other)
