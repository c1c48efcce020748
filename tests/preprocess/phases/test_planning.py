import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.conftest import run_process

TEXTS = [tiny.program(number) for number in range(200)]


def hashes(folder, split):
    return {row["content_hash"] for row in folder.kept if row["split"] == split}


def test_validation_is_never_empty_from_twenty_documents(prepare):
    assert len(hashes(prepare(TEXTS[:20], "--validation-fraction", 1e-9), "validation")) == 1
    assert not hashes(prepare(TEXTS[:19], "--validation-fraction", 1e-9), "validation")
    assert not hashes(prepare(TEXTS, "--validation-fraction", 0), "validation")


def test_the_seed_and_not_the_order_decides_the_split(prepare):
    chosen = hashes(prepare(TEXTS, "--validation-size", 30), "validation")
    assert len(chosen) == 30
    assert hashes(prepare(TEXTS[::-1], "--validation-size", 30), "validation") == chosen
    assert hashes(prepare(TEXTS, "--validation-size", 30, "--seed", 1), "validation") != chosen


@pytest.mark.slow
@pytest.mark.parametrize("validation", [(), ("--validation-size", 25)])
def test_sampling_leaves_validation_as_it_is(prepare, validation):
    texts = [f"value = {number}\n" for number in range(5000)]
    whole, sample = prepare(texts, *validation), prepare(texts, "--sample", 0.01, *validation)
    assert hashes(sample, "validation") == hashes(whole, "validation")
    assert 10 < len(hashes(sample, "validation")) < 45
    assert 25 < len(hashes(sample, "train")) < 80
    assert sample.dropped == {"not_sampled": 5000 - len(sample.kept)}


@pytest.mark.parametrize("validation", [("--validation-fraction", 0.3), ("--validation-size", 31)])
def test_copies_are_never_on_both_sides(prepare, small_units, validation):
    folder = prepare(TEXTS[:50] * 3, "--dedup", "none", *validation)
    assert len(folder.kept) == 150
    assert hashes(folder, "validation")
    assert not hashes(folder, "validation") & hashes(folder, "train")


@pytest.mark.parametrize("dedup", ["exact", "none"])
def test_a_validation_dataset_is_held_out_with_its_copies(prepare, dedup):
    tiny.write_jsonl("held.jsonl", TEXTS[5:10])
    folder = prepare(TEXTS, "--validation-dataset", "held.jsonl", "--dedup", dedup, "--limit", 30)
    assert [row["source"] for row in folder.kept if row["split"] == "validation"] == ["held.jsonl"] * 5
    assert (len(hashes(folder, "train")), folder.dropped) == (25, {"duplicate": 5})


def test_duplicates_name_their_first_copy_across_blocks(prepare, small_units, monkeypatch):
    monkeypatch.setattr("codetune.preprocess.phases.plan._SMALLEST_BLOCK", 30)
    monkeypatch.setattr("codetune.preprocess.phases.ledger._DOCUMENTS_IN_A_FILE", 50)
    texts = [TEXTS[number * number % 41] for number in range(200)]
    folder = prepare(texts, "--shard-size", 1000, "--no-spy")
    expected = [None if texts.index(text) == n else texts.index(text) for n, text in enumerate(texts)]
    assert [row["duplicate_of"] for row in folder.ledger] == expected
    assert folder.texts() == list(dict.fromkeys(texts))


@pytest.mark.parametrize("validation", [(), ("--validation-size", 10)])
def test_the_budget_takes_whole_documents_and_counts_no_others(prepare, small_units, validation):
    folder = prepare(TEXTS, "--max-tokens", "5k", *validation)
    read = len(folder.ledger)
    assert read == folder.manifest["documents"]["read"] < 200
    assert folder.manifest["splits"]["train"]["tokens"] <= 5000
    assert (
        prepare(TEXTS, "--limit", read, *validation).manifest["fingerprint"] == folder.manifest["fingerprint"]
    )
    one_more = prepare(TEXTS, "--limit", read + 1, *validation).manifest["splits"]
    assert one_more["train"]["tokens"] + (0 if validation else one_more["validation"]["tokens"]) > 5000


def test_amounts_that_leave_nothing_to_train_on_are_explained(attempt):
    attempt(TEXTS, "--max-tokens", 5).refused("--max-tokens")
    attempt(TEXTS[:5], "--validation-size", 5).refused("validation 5")
    attempt(TEXTS, "--validation-size", 5, "--validation-fraction", 0.1).refused("exclude", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [(), ("--max-tokens", "9k")])
def test_one_worker_and_two_give_the_same_bytes(prepare, small_units, budget):
    flags = ("--shard-size", 3000, "--validation-fraction", 0.1, *budget)
    one = prepare(TEXTS + TEXTS[:9], "--workers", 1, *flags, out="one")
    assert prepare(TEXTS + TEXTS[:9], "--workers", 2, *flags, out="two").files() == one.files()


@pytest.mark.slow
def test_place_locale_and_hash_seed_change_no_byte(prepare, tokenizer):
    expected = prepare([*TEXTS, "s = 'é'\n"]).files()
    Path("elsewhere").mkdir()
    source = shutil.copy("corpus.jsonl", "elsewhere")
    environment = {"PYTHONHASHSEED": "7", "LC_ALL": "C", "PYTHONUTF8": "0", "TZ": "Asia/Tokyo"}
    run_process("preprocess", "--dataset", source, "--out", "b", "--model", tokenizer, env=environment).ok()
    assert tiny.Folder("b").files() == expected
