import pytest
from transformers import AutoTokenizer

from codetune.preprocess import idioms
from codetune.spy.grammar import PLACEHOLDERS
from tests import tiny

RECORDS = [{"content": tiny.program(n) + "name = 'é <a>'\n", "repo": f"repo{n % 5}"} for n in range(60)]


def idioms_of(folder):
    return [token for token in folder.manifest["tokenizer"]["added_tokens"] if token not in PLACEHOLDERS]


def tokens_of(folder):
    return sum(split["tokens"] for split in folder.manifest["splits"].values())


@pytest.mark.parametrize("spy", ["--spy", "--no-spy"])
def test_idioms_save_tokens_and_change_no_text(prepare, attempt, spy):
    plain, without = prepare(RECORDS, "--no-spy", out="plain"), prepare(RECORDS, spy, out="without")
    summary = " ".join(attempt(RECORDS, spy, "--idioms", 40).ok().out.split())
    folder = tiny.Folder("out")
    assert 30 <= len(idioms_of(folder)) <= 40
    assert folder.texts() == without.texts()
    assert tokens_of(folder) < 0.7 * tokens_of(without)
    assert f"saved {1 - tokens_of(folder) / tokens_of(plain):.1%}" in summary
    assert "harder to learn" in summary
    loaded = AutoTokenizer.from_pretrained(folder.path / "tokenizer")
    assert [loaded.encode(text) for text in folder.texts()] == [folder.ids(row)[:-1] for row in folder.kept]
    reused = prepare(RECORDS, spy, "--tokenizer", folder, "--validation-fraction", 0.005, out="reused")
    assert reused.manifest["fingerprint"] == folder.manifest["fingerprint"]


def test_no_idiom_is_one_repositorys_own_or_held_out_or_a_secret(prepare):
    secret = "gh" + "p_" + "Qz7" * 12
    records = [
        r | {"content": r["content"] + f"key = '{secret}'\n" + "zzz.yyy()\n" * 9 * (r["repo"] == "repo0")}
        for r in RECORDS
    ]
    held_out = tiny.write_jsonl(
        "held.jsonl", [{"content": f"qqq.jjj({n})\n" * 99, "repo": str(n)} for n in range(9)]
    )
    learned = "\0".join(idioms_of(prepare(records, "--idioms", 200, "--validation-dataset", held_out)))
    assert "DACT" in learned
    assert not [part for part in ("Qz", "zz", "qq") if part in learned]


@pytest.mark.slow
def test_with_one_repository_files_are_counted_and_workers_change_nothing(prepare):
    texts = [record["content"] for record in RECORDS]
    one, two = (prepare(texts, "--idioms", 20, "--workers", count, out=f"out{count}") for count in (1, 2))
    assert idioms_of(one)
    assert one.files() == two.files()


@pytest.mark.slow
def test_a_model_with_idioms_still_answers_in_python(codetune, make_shards, learn):
    body = "def total(data):\n    if data is not None:\n        return data\n"
    folder = make_shards([f"# File {n}\n{body}" for n in range(20)], idioms=3, spy=True)
    assert (
        codetune("generate", "--model", learn(folder), "--prompt", "# File 1\n").ok().out
        == f"# File 1\n{body}"
    )
    assert any("<" in idiom for idiom in idioms_of(folder))


def test_too_little_to_learn_from_is_told(attempt):
    attempt(["x = 1\n", "y = 2\n"], "--idioms", 9).refused("no idiom")
    assert "too small to teach SPy" in attempt(RECORDS, "--spy").ok().out


def test_held_out_text_gives_no_idiom_though_the_training_source_has_it_too(prepare):
    held = [{"content": f"qqq.jjj({n})\n" * 99, "repo": str(n)} for n in range(9)]
    folder = prepare(
        held + RECORDS, "--idioms", 200, "--validation-dataset", tiny.write_jsonl("held.jsonl", held)
    )
    assert "qq" not in "".join(idioms_of(folder))


@pytest.mark.parametrize("flags", [(), ("--sample", 0.3), ("--max-tokens", 3000)])
def test_the_sample_holds_no_document_that_validation_size_takes(prepare, monkeypatch, flags):
    seen, owners = [], idioms._owners
    monkeypatch.setattr(idioms, "_owners", lambda documents: (seen.extend(documents), owners(documents))[1])
    broken = [{"content": f"print 'old {n}'\n", "path": "old.py"} for n in range(40)]
    folder = prepare(
        broken + [r | {"path": "a.py"} for r in RECORDS], "--idioms", 9, "--validation-size", 20, *flags
    )
    training = {row["content_hash"] for row in folder.kept if row["split"] == "train"}
    assert seen
    assert {document.content_hash for document in seen} <= training


def test_reused_idioms_are_not_credited_to_spy(attempt, prepare):
    folder = prepare(RECORDS, "--spy", "--idioms", 9, out="first")
    assert "SPy with idioms saved" in attempt(RECORDS, "--tokenizer", folder).ok().out
