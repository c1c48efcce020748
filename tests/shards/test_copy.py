import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from codetune import CodetuneError
from codetune.shards import copy_folder, read_examples
from codetune.shards.folder import ShardFolder
from tests import tiny
from tests.conftest import run_process
from tests.hub import Repo, running_hub
from tests.shards.damage import SHARD, edit_manifest, flip

TRAIN = ("--out", "run", "--max-steps", 2, "--global-batch", 2)


@pytest.mark.slow
def test_a_local_copy_is_equal_and_replaces_nothing_unasked(codetune, shards, prepare):
    codetune("copy", shards, "copied").ok()
    assert tiny.Folder("copied").files() == shards.files()
    other = prepare(["x = 1"])
    codetune("copy", other, "copied").refused("--overwrite")
    codetune("copy", other, "copied", "--overwrite").ok()
    assert tiny.Folder("copied").files() == other.files()
    Path("project").mkdir()
    Path("project/README.md").write_text("Mine")
    codetune("copy", shards, "project", "--overwrite").refused("README.md")


@pytest.mark.parametrize("target", ["copied", "memory://copied"])
def test_a_copy_resumes_and_has_no_manifest_until_it_is_whole(shards, own_shards, monkeypatch, target):
    monkeypatch.setattr("codetune.shards.transfer.delivery._BATCH_FILES", 1)
    last = "validation/00000.arrow"
    flip(own_shards / last)
    with pytest.raises(CodetuneError, match=last):
        copy_folder(own_shards, target)
    assert ShardFolder(target).manifest_bytes() is None
    flip(own_shards / last)
    (own_shards / SHARD).unlink()  # It has arrived, so it is not needed again.
    copy_folder(own_shards, target)
    copy_folder(target, "back")
    assert tiny.Folder("back").files() == shards.files()


@pytest.mark.slow
def test_a_folder_trains_from_s3_when_source_and_original_are_gone(codetune, prepare, model, s3):
    folder, url = prepare([tiny.program(n) for n in range(20)], "--seq-length", 64), "s3://team/shards/v1"
    codetune("copy", folder, url).ok()
    codetune("copy", folder, "s3://nobodys/shards").refused("bucket")
    shutil.rmtree(folder)
    Path("corpus.jsonl").unlink()
    codetune("verify", url).ok()
    assert json.loads(codetune("inspect", url, "--json").ok().out) == folder.manifest
    codetune("train", "--shards", url, "--model", model, *TRAIN, "--dry-run").ok()
    assert not list(Path("cache").rglob("*.arrow"))
    codetune("train", "--shards", url, "--model", model, *TRAIN).ok()
    assert folder.manifest["fingerprint"] in Path("run/final/README.md").read_text()

    s3.pipe(f"{url}/{SHARD}", b"damaged")
    codetune("verify", url).refused(SHARD)
    codetune("train", "--shards", url, "--model", model, *TRAIN, "--overwrite").ok()  # From the cache.
    flip(next(Path("cache").glob(f"{folder.manifest['fingerprint']}*/{SHARD}")))
    codetune("train", "--shards", url, "--model", model, *TRAIN, "--overwrite").refused(SHARD)


def test_a_remote_folder_lends_its_tokenizer_with_what_its_tokens_stand_for(shards, prepare):
    copy_folder(shards, "memory://lender")
    folder = prepare(["x = 1"], "--tokenizer", "memory://lender")
    assert folder.manifest["tokenizer"] == shards.manifest["tokenizer"]


def test_runs_that_share_a_cache_fetch_each_file_once(shards, monkeypatch):
    copy_folder(shards, "memory://shared")
    fetched, fetch = [], ShardFolder.fetch
    monkeypatch.setattr(
        ShardFolder, "fetch", lambda place, path, *rest: (fetched.append(path), fetch(place, path, *rest))
    )
    with ThreadPoolExecutor(6) as threads:
        examples = list(threads.map(read_examples, ["memory://shared"] * 6, [2] * 6))
    assert examples == [read_examples(shards, 2)] * 6
    assert sorted(fetched) == ["tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json", SHARD]


@pytest.mark.slow
def test_the_hub_gets_a_private_repository_and_gated_data_a_reminder(own_shards, tmp_path):
    terms, url = "https://example.com/terms", "hf://datasets/team/shards"
    edit_manifest(own_shards, lambda manifest: manifest["sources"][0].update(terms=terms))
    with running_hub(tmp_path / "home") as hub:
        run_process("copy", own_shards, url, env=hub.env | {"HF_TOKEN": ""}).refused("hf auth login")
        assert terms in run_process("copy", own_shards, url, env=hub.env).ok().err
        assert hub.repos["datasets/team/shards"].private
        assert hub.commits[-1] == ["manifest.json"]
        files = tiny.Folder(own_shards).files()
        del files[".gitignore"]
        assert hub.repos["datasets/team/shards"].files == files
        run_process("train", "--shards", url, *TRAIN, env=hub.env).ok()
        hub.repos["datasets/team/open"] = Repo({".gitattributes": b""})
        run_process("copy", url, "hf://datasets/team/open/v1", env=hub.env).refused("--public")
        assert list(hub.repos["datasets/team/open"].files) == [".gitattributes"]
        hub.meanwhile = {"v1/train/00000.arrow": b"Another copy's"}
        run_process("copy", url, "hf://datasets/team/open/v1", "--public", env=hub.env).refused(
            "Someone else"
        )
        del hub.repos["datasets/team/open"].files[hub.meanwhile.popitem()[0]]
        hub.failures["commit"] = [400, 503]
        run_process("copy", url, "hf://datasets/team/open/v1", "--public", env=hub.env).refused(
            "400", "Trouble"
        )
        run_process("copy", url, "hf://datasets/team/open/v1", "--public", env=hub.env).ok()
        run_process("verify", "hf://datasets/team/open/v1", env=hub.env).ok()


def test_overwrite_spares_foreign_files_and_a_whole_target(codetune, shards, own_shards, prepare):
    filesystem, _ = ShardFolder("memory://theirs").remote
    filesystem.pipe("/theirs/README.md", b"Mine")
    codetune("copy", shards, "memory://theirs", "--overwrite").refused("README.md")
    assert filesystem.cat("/theirs/README.md") == b"Mine"
    other = prepare(["x = 1"])
    flip(own_shards / SHARD)
    codetune("copy", own_shards, other, "--overwrite").refused(SHARD)
    codetune("verify", other).ok()
    for source in (shards, other):
        codetune("copy", source, "memory://replaced", "--overwrite").ok()
        codetune("verify", "memory://replaced").ok()
    filesystem.pipe("/replaced/train/00009.arrow", b"Stray")
    codetune("verify", "memory://replaced").refused("00009")


def test_an_edited_card_travels_and_is_never_replaced_unasked(codetune, shards, own_shards):
    (own_shards / "README.md").write_text("Our notes")
    assert "edited" in codetune("copy", own_shards, "copied").ok().err
    codetune("copy", shards, "copied").ok()
    assert Path("copied/README.md").read_text() == "Our notes"
