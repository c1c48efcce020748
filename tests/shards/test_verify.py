import json
import os
import random
import shutil
import stat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from codetune.shards import manifest as manifests
from codetune.shards.reader import SplitReader
from codetune.shards.rows import Rows, schema
from codetune.shards.writer import write_shard
from tests import tiny
from tests.shards.damage import SHARD, edit_manifest, flip

TRAIN = ("--out", "run", "--max-steps", 1, "--global-batch", 2)


def test_a_whole_folder_passes(codetune, shards):
    assert json.loads(codetune("verify", shards, "--json").ok().out) == {"whole": True, "problems": {}}


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 100),
        Path.unlink,
        flip,
        lambda path: shutil.copy(f"mine/validation/{path.name}", path),
    ],
    ids=["truncated", "deleted", "flipped", "swapped"],
)
def test_a_damaged_shard_is_named_and_never_trained_on(codetune, own_shards, damage):
    damage(own_shards / SHARD)
    codetune("verify", own_shards).refused(SHARD)
    codetune("train", "--shards", own_shards, *TRAIN).refused(SHARD)
    codetune("copy", own_shards, "copied").refused(SHARD)
    assert not list(Path().glob("run/checkpoint*")) + list(Path().glob("copied/manifest.json"))


def test_verify_names_every_wrong_file(codetune, own_shards):
    wrong = [SHARD, "documents/00000.parquet", "tokenizer/tokenizer.json"]
    for path in wrong:
        flip(own_shards / path)
    shutil.copy(own_shards / SHARD, own_shards / "train/00007.arrow")
    assert set(json.loads(codetune("verify", own_shards, "--json").out)["problems"]) == {
        *wrong,
        "train/00007.arrow",
    }


def test_a_team_can_read_the_files_and_training_writes_nothing_there(prepare, codetune, model):
    before = os.umask(0o002)
    try:
        folder = prepare([tiny.program(n) for n in range(4)], "--seq-length", 64)
    finally:
        os.umask(before)
    paths = [folder.path, *folder.path.rglob("*")]
    assert all(path.stat().st_mode & stat.S_IRGRP and path.stat().st_mode & stat.S_IWGRP for path in paths)
    for path in paths:
        path.chmod(0o555)
    times = [path.stat().st_mtime_ns for path in paths]
    codetune("train", "--shards", folder, "--model", model, *TRAIN).ok()
    assert [path.stat().st_mtime_ns for path in [folder.path, *folder.path.rglob("*")]] == times


def test_counts_beyond_31_bits_reach_the_right_row(own_shards):
    """One shard's counts are listed thousands of times, and only the last is ever opened."""
    tokens = (np.arange(1 << 20) // 4 % 400).astype("<u2")
    cuts = np.arange(0, len(tokens) + 1, 4)
    rows = Rows(tokens, cuts, np.full(len(cuts) - 1, 4), cuts // 4, None)
    last = write_shard(own_shards, "train/09000.arrow", schema(tokens.dtype, False), [rows])
    manifest = manifests.read_manifest(own_shards)
    listed = [last.model_copy(update={"path": f"train/{n:05d}.arrow"}) for n in range(9001)]
    totals = {"shards": listed, "rows": 9001 * last.rows, "tokens": 9001 * last.tokens}
    splits = manifest.splits | {"train": manifest.splits["train"].model_copy(update=totals)}
    fingerprint = manifests.fingerprint(manifest.tokenizer.sha256, splits)
    manifests.write_manifest(
        own_shards, manifest.model_copy(update={"splits": splits, "fingerprint": fingerprint})
    )
    reader = SplitReader(own_shards, manifests.read_manifest(own_shards), "train")
    assert len(reader) > 2**31
    assert reader[9000 * last.rows + 123].tokens.tolist() == [123] * 4


@pytest.mark.parametrize("path", ["../outside.arrow", "/etc/hostname", "train/../../x.arrow", "train.py"])
def test_a_path_that_is_not_the_formats_is_refused(codetune, own_shards, path):
    edit_manifest(own_shards, lambda manifest: manifest["files"].update({path: "0" * 64}))
    for command in (["verify"], ["inspect"], ["train", "--shards"]):
        codetune(*command, own_shards).refused("manifest.json", "damaged")
    codetune("copy", own_shards, "copied").refused("manifest.json")


def test_a_link_out_of_the_folder_is_refused(codetune, own_shards):
    (own_shards / SHARD).rename("outside.arrow")
    (own_shards / SHARD).symlink_to(Path("outside.arrow").absolute())
    codetune("train", "--shards", own_shards, *TRAIN).refused("outside its folder")
    codetune("copy", own_shards, "copied").refused("outside its folder")


def test_an_id_beyond_the_vocabulary_is_refused(codetune, own_shards):
    table = pa.ipc.open_file((own_shards / SHARD).read_bytes()).read_all()
    rows = table.to_pylist()
    rows[0]["input_ids"][1] = 60_000
    with pa.ipc.new_file(own_shards / SHARD, table.schema) as file:
        file.write_table(pa.Table.from_pylist(rows, table.schema))
    edit_manifest(own_shards)
    codetune("train", "--shards", own_shards, *TRAIN).refused(SHARD, "60000")


def test_a_tokenizer_that_names_remote_code_is_refused(codetune, own_shards):
    (own_shards / "tokenizer/tokenizer_config.json").write_text(
        '{"auto_map": {"AutoTokenizer": ["run.Me", null]}}'
    )
    (own_shards / "tokenizer/run.py").write_text("open('ran', 'w')")
    edit_manifest(own_shards)
    codetune("train", "--shards", own_shards, *TRAIN).refused("remote code")
    assert "remote code" in codetune("verify", own_shards).out
    assert not Path("ran").exists()


def test_a_newer_format_asks_for_an_upgrade(codetune, own_shards):
    edit_manifest(own_shards, lambda manifest: manifest.update(format_version=99))
    codetune("inspect", own_shards).refused("version 99", "Upgrade")


def scramble(value, chance):
    """Replaces or removes one value, somewhere inside."""
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and chance.random() < 0.8:
        scramble(value[key], chance)
    elif chance.random() < 0.2:
        del value[key]
    else:
        value[key] = chance.choice([None, -1, 0, 2, 2**40, 1.5, "", "../x", [], {}, True, "f" * 64])


@pytest.mark.slow
def test_seeded_damage_gives_only_clear_errors(codetune, make_shards):
    records = [{"prompt": f"q{n}", "completion": "a" * n, "repo": f"r{n % 2}"} for n in range(1, 12)]
    whole, folder, refused = make_shards(records), Path("fuzzed"), 0
    for seed in range(150):
        chance = random.Random(seed)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(whole, folder)
        path = folder / chance.choice(
            ["manifest.json", SHARD, SHARD, "documents/00000.parquet", "tokenizer/tokenizer_config.json"]
        )
        if path.suffix == ".json":
            edit_manifest(folder)
            scramble(content := json.loads(path.read_text()), chance)
            path.write_text(json.dumps(content))
        else:
            for _ in range(3):
                flip(path, chance.randrange(10**6), 1 << chance.randrange(8))
        if path.name != "manifest.json":
            edit_manifest(folder)
        for command in (
            ["verify"],
            ["inspect"],
            ["inspect", "--show", 99],
            ["remove", "--repo", "r0", "--out", "new", "--overwrite"],
        ):
            if (outcome := codetune(*command, folder)).code:
                outcome.refused()
                refused += 1
    assert refused > 150


@pytest.mark.parametrize(
    ("spied", "place", "value"),
    [
        (True, "settings.spy", False),
        (False, "settings.spy", True),
        (True, "splits.validation.source_bytes", 1),
        (True, "documents.changed", {}),
        (True, "settings.packing", "none"),
    ],
)
def test_a_manifest_that_its_ledger_contradicts_is_refused(codetune, make_shards, spied, place, value):
    folder = make_shards([tiny.program(number) for number in range(9)], spy=spied)
    *outer, last = place.split(".")
    inner = folder.manifest
    for key in outer:
        inner = inner[key]
    inner[last] = value
    (folder.path / "manifest.json").write_text(json.dumps(folder.manifest))
    outcome = codetune("verify", folder)
    assert (outcome.code, place in outcome.out) == (1, True)
    codetune("train", "--shards", folder).refused(place)


def test_an_edited_card_is_a_warning(codetune, own_shards):
    (own_shards / "README.md").write_text("Our notes")
    assert "has been edited" in codetune("verify", own_shards).ok().err


def test_python_that_spy_leaves_as_it_is_verifies(prepare, codetune):
    codetune(
        "verify", prepare([{"content": "# Note\n", "path": "a.py"}, {"content": "int a;", "path": "a.c"}])
    ).ok()
