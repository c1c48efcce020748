"""The completion benchmark: an oracle must score 1 in every form, and a model that has learned files must win."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc
import pytest

from codetune import spy
from codetune.completion.code import Code
from codetune.completion.policy import policy_of
from codetune.completion.prompts import Prompter
from codetune.encode.documents import StoredDocuments
from codetune.evaluate.completion import GapFiller, is_exact
from codetune.evaluate.completion_scores import marks_of
from codetune.evaluate.gaps import Gap, SourceFile, cut_gaps, read_gaps
from codetune.inference.constraints import Constraint
from codetune.inference.generator import Generator
from codetune.inference.requests import Ending, Request
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from codetune.progress import ignore_progress
from codetune.retrieval.windows import CodeFile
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
    assert all(len(gap.repository) > 1 for gap in gaps)
    if "fim_rate" in form:
        assert "Bits per byte" in codetune("evaluate", "--model", model, "--dataset", folder).ok().out


@pytest.mark.parametrize("form", [FORMS[0], FORMS[3], FORMS[2]])
def test_the_true_continuation_scores_one(codetune, make_shards, learn, monkeypatch, form):
    final = learn(make_shards(RECORDS[:8], **HELD_OUT, **form), steps=1)
    source = tiny.write_jsonl("all.jsonl", RECORDS)
    gaps = read_gaps(str(source), 15, 3, ignore_progress)
    gaps.sort(key=lambda gap: (gap.repo, gap.path, gap.line))
    asked = (gap for gap in gaps for _ in ("alone", "with retrieval"))

    def oracle(generator, request, sampling, on_text):
        gap = next(asked)
        whole = gap.prefix + gap.middle + gap.suffix
        rest = "".join(request.constraint.starts) + gap.middle
        if "fim_rate" not in form:
            read = generator.text_of(Prompter(generator).code(Code(gap.prefix)).request.ids)
            rest = (spy.encode(whole) if generator.traits.spy else whole)[len(read) :]
        any(on_text(character, 1.0) for character in rest)
        return Ending(1, True)

    monkeypatch.setattr(Generator, "stream", oracle)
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
    assert (tuned["gaps"], tuned["verdicts"]["edit_similarity_alone"]) == (18, "better")

    # One pass over the true text must tell the same as decoding does.
    gaps = read_gaps(str(source), 60, 0, ignore_progress)
    filler = GapFiller(Generator(find_model(str(final)), False), policy_of(), Sampling(max_new_tokens=64))
    for retrieves in (False, True):
        decoded = [is_exact(filler.answer(gap, retrieves), gap) for gap in gaps]
        assert [filler.check(gap, retrieves).is_exact for gap in gaps] == decoded
        assert 0 < sum(decoded) < len(gaps)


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
        "left side, retrieval"
        in codetune("evaluate", "--model", model, "--benchmark", "completion", "--dataset", source).ok().out
    )


def gap_of(middle, prefix="x = ", path="a.py"):
    return Gap("block", None, path, path.endswith(".py"), prefix, middle, "\n", [])


@pytest.mark.parametrize(
    ("answer", "path", "is_right"),
    [
        ("if a:\n        f(1,\n 2)\n    g()", "a.py", True),
        ("if a:\n        f(1, 2)\n        g()", "a.py", False),
        ("    if a:\n        f(1, 2)\n    g()", "a.py", False),
        ("if a:\n        f(1, 2)\n        g()", "a.ts", True),
    ],
)
def test_only_pythons_indentation_counts_of_all_layout(answer, path, is_right):
    assert is_exact(answer, gap_of("if a:\n        f(1, 2)\n    g()", "def f():\n    ", path)) == is_right


def test_the_figures_are_the_usual_ones():
    assert marks_of(["kit ten", "a = 1"], [gap_of("sitting"), gap_of("a=1")]) == {
        "exact_match": [0, 1],
        "edit_similarity": [1 - 3 / 7, 1],
    }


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


COMMENTED = {
    "a.ts": "import 'x'\n/**\n  No stars\n    on these\n*/\nconst t = `\n  some text\n`\nuse(t, '//')\n",
    "a.py": 'import x\ns = """\nsome text here\n    and more of it\n"""\nuse(t, "#")\n',
    "a.go": "package a\n/*\nsome text here\n\tand more of it\n*/\nuse(t, 1)\n",
    "a.lua": "local x\n--[[\nsome text here\n]]\n-- and more of it\nuse(t, 1)\n",
}


@pytest.mark.parametrize("name", COMMENTED)
def test_no_gap_lies_in_a_block_comment_or_a_long_string(name):
    tiny.write_tree(
        {f"src/{name}": COMMENTED[name], "src/notes.md": "# Notes\nThese are words.\nAnd more words.\n"}
    )
    gaps = read_gaps("src", 30, 0, ignore_progress)
    last_line = COMMENTED[name].count("\n")
    assert {(gap.path, gap.line) for gap in gaps} == {(name, last_line)}


def test_cutting_reads_no_more_files_in_a_large_repository():
    read = set()

    def file(number):
        return SourceFile(
            "r", f"{number}.py", "python", str(number), lambda: read.add(number) or tiny.program(number)
        )

    assert len(cut_gaps(list(map(file, range(20_000))), 30, 0)) == 30
    assert len(read) < 200


def test_a_gaps_own_file_and_its_copies_are_never_counted(model):
    text = "".join(f"value_{number} = first_{number * 7919} + second\n" for number in range(12))
    generator = Generator(find_model(str(model)), False)
    filler = GapFiller(generator, policy_of(), Sampling(max_new_tokens=64))

    gap = gap_of("first_0 + second", text[:10])

    def bits_beside(other):
        repository = (CodeFile("a.py", text), CodeFile("b.py", other))
        return filler.check(replace(gap, suffix=text[26:], repository=repository), True).bits

    assert bits_beside(text) == bits_beside("") > bits_beside(text.replace("value", "other"))


def test_the_bits_of_a_gap_are_those_of_a_plain_model(model):
    import torch
    from transformers import AutoModelForCausalLM

    generator = Generator(find_model(str(model)), False)
    ids = generator.encoder.encode([tiny.program(3, 1)])[0].tolist()
    plain = AutoModelForCausalLM.from_pretrained(model)
    for cut in (30, 40, 20):  # The later ones find a part of their prompt in the cache.
        labels = torch.tensor([[-100] * cut + ids[cut : cut + 9]])
        loss = plain(torch.tensor([ids[: cut + 9]]), labels=labels).loss.item()
        prediction = generator.predict(Request(ids[:cut], Constraint()), ids[cut : cut + 9])
        assert sum(prediction.nats) / 9 == pytest.approx(loss, rel=1e-5)
