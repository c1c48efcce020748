"""The completion benchmark: an oracle must score 1 in every form, and a model that has learned files must win."""

import json
from pathlib import Path

import pyarrow.compute as pc
import pytest

from codetune import spy
from codetune.encode.documents import StoredDocuments
from codetune.evaluate.completion import answer_in, marks_of, paired_difference, read_gaps
from codetune.inference.generator import Generator, Reply
from codetune.inference.prompts import Code, Prompter
from codetune.progress import ignore_progress
from tests import tiny
from tests.repositories import FILES, RECORDS

HELD_OUT = {"hold_out_by": "file", "validation_size": 6, "seq_length": 128}
FORMS = [
    {"spy": False},
    {"fim_rate": 0.7},
    {"fim_rate": 0.7, "repo_context": True},
    {"repo_context": True, "spy": True},
]


@pytest.mark.parametrize("form", FORMS)
def test_held_out_files_come_back_from_any_folder(make_shards, codetune, model, form):
    folder = make_shards(RECORDS, **HELD_OUT, **form)
    stored = StoredDocuments(str(folder))
    records = list(stored.records(pc.field("split").is_valid()))
    assert len(records) == len(folder.kept) > 0
    for record in records:
        text = FILES[record["repo"], record["path"]]
        assert stored.text(record) == (spy.encode(text) if folder.manifest["settings"]["spy"] else text)
    held_out = {(row["repo"], row["path"]) for row in folder.kept if row["split"] == "validation"}
    gaps = read_gaps(str(folder), 12, 0, ignore_progress)
    assert {(gap.repo, gap.path) for gap in gaps} <= held_out
    assert {gap.kind for gap in gaps} == {"rest of line", "line", "block"}
    assert all(gap.context and gap.path not in dict(gap.context) for gap in gaps)
    if "fim_rate" in form:
        assert "Bits per byte" in codetune("evaluate", "--model", model, "--dataset", folder).ok().out


@pytest.mark.parametrize("form", [FORMS[0], FORMS[3], FORMS[2]])
def test_the_true_continuation_scores_one(codetune, make_shards, learn, monkeypatch, form):
    final = learn(make_shards(RECORDS[:8], **HELD_OUT, **form), steps=1)
    source = tiny.write_jsonl("all.jsonl", RECORDS)
    gaps = iter(2 * read_gaps(str(source), 15, 3, ignore_progress))

    def oracle(generator, requests, sampling, is_done):
        for _ in requests:
            gap = next(gaps)
            whole = gap.prefix + gap.middle + gap.suffix
            read = (
                ""
                if "fim_rate" in form
                else generator.text_of(Prompter(generator).code(Code(gap.prefix)).request.ids)
            )
            rest = (
                gap.middle
                if "fim_rate" in form
                else (spy.encode(whole) if generator.traits.spy else whole)[len(read) :]
            )
            yield Reply(generator.encoder.encode([rest])[0].tolist(), True)

    monkeypatch.setattr(Generator, "generate", oracle)
    flags = (
        "--benchmark",
        "completion",
        "--dataset",
        source,
        "--limit",
        15,
        "--seed",
        3,
        "--suffix",
        "--json",
    )
    outcome = codetune("evaluate", "--model", final, *flags).ok()
    scores = json.loads(outcome.out)[0]
    assert (scores["exact_match"], scores["edit_similarity_alone"]) == (1, 1), Path(
        scores["samples"]
    ).read_text()
    assert scores["sees_suffix"] == ("fim_rate" in form)


@pytest.mark.slow
def test_a_model_that_learned_the_files_wins_and_is_suspected(codetune, make_shards, learn, model):
    final = learn(make_shards(RECORDS[:9], **HELD_OUT | {"validation_size": 1}, spy=False, repo_context=True))
    source = tiny.write_jsonl("seen.jsonl", RECORDS[:9])
    outcome = codetune(
        "evaluate",
        "--model",
        model,
        "--model",
        final,
        "--benchmark",
        "completion",
        "--dataset",
        source,
        "--limit",
        18,
        "--json",
    ).ok()
    base, tuned = json.loads(outcome.out)
    gain, low, _ = tuned["differences"]["edit_similarity"]
    assert low > 0
    assert gain == pytest.approx(tuned["edit_similarity"] - base["edit_similarity"])
    assert outcome.err.count("was trained on") == 1


def test_crosscodeevals_records_are_gaps(codetune, model):
    record = {
        "prompt": "import a\nx = a.",
        "groundtruth": "f(1)",
        "right_context": "\n",
        "metadata": {"file": "b.py", "repository": "r"},
    }
    record["crossfile_context"] = {
        "text": "",
        "list": [{"filename": "a.py", "retrieved_chunk": "def f(n): ..."}],
    }
    (gap,) = read_gaps(
        str(source := tiny.write_jsonl("line_completion.jsonl", [record])), None, 0, ignore_progress
    )
    assert (gap.middle, gap.context) == ("f(1)", [("a.py", "def f(n): ...")])
    assert (
        "left side, other files"
        in codetune("evaluate", "--model", model, "--benchmark", "completion", "--dataset", source).ok().out
    )


def test_an_answer_ends_with_its_statement_or_block():
    text = "if a:\n    x = f(1,\n  2)\n    y = ')'\nz = 3"
    assert answer_in(text, 14, "rest of line") == ("f(1,\n  2)", True)
    assert answer_in(text, 10, "block") == ("x = f(1,\n  2)\n    y = ')'", True)
    assert answer_in(text[:17], 10, "line") == ("x = f(1", False)


def test_the_figures_are_the_usual_ones():
    assert marks_of(["kit ten", "a = 1"], ["sitting", "a=1"]) == {
        "exact_match": [0, 1],
        "edit_similarity": [1 - 3 / 7, 1],
    }
    assert paired_difference([1, 1, 0, 0], [0, 0, 0, 0]) == pytest.approx((0.5, -0.0658, 1.0658), abs=1e-4)


@pytest.mark.parametrize("form", [{"fim_rate": 1.0}, {"repo_context": True, "spy": False}, FORMS[2]])
def test_sentencepiece_gains_and_loses_no_space(make_shards, tmp_path, form):
    own = tiny.save_tokenizer(
        tmp_path / "own", tiny.sentencepiece(legacy=False), eos_token="</s>", bos_token="<s>"
    )
    folder = make_shards(RECORDS[:12], **HELD_OUT, **form, tokenizer=str(own))
    stored = StoredDocuments(str(folder))
    records = list(stored.records(pc.field("split").is_valid()))
    assert len(records) == len(folder.kept) > 0
    for record in records:
        assert stored.text(record) == FILES[record["repo"], record["path"]]
    assert not any("|> " in folder.tokenizer.decode(row["input_ids"], False) for row in folder.rows())


def test_no_gap_lies_in_brackets_or_a_comment():
    Path("a.py").write_text(
        "import a\nx: (  # note\n    int\n    | str\n) = 1\nprint(x)  # shown\nlast = {1: 2}\n"
    )
    assert [gap.middle[-2:] for gap in read_gaps("a.py", 9, 0, ignore_progress)] == ["2}"]
