"""The completion benchmark: an oracle must score 1 in every form, and a model that has learned files must win."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc
import pytest
import torch
from transformers import AutoModelForCausalLM

from codetune import spy
from codetune.completion.code import Code
from codetune.completion.completer import Completer
from codetune.completion.policy import policy_of
from codetune.completion.prompts import Prompter
from codetune.encode.documents import StoredDocuments
from codetune.evaluate.figures import Typing
from codetune.evaluate.gaps import Gap, SourceFile, by_file, cut_gaps, read_gaps
from codetune.evaluate.typist import Typist, Way, without_layout
from codetune.inference.constraints import Constraint
from codetune.inference.generator import Generator
from codetune.inference.requests import Ending, Request
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from codetune.progress import ignore_progress
from codetune.retrieval.windows import CodeFile
from tests import tiny
from tests.evaluate.typing_by_hand import type_through_infill
from tests.repositories import FILES, RECORDS
from tests.serve.servers import serving

HELD_OUT = {"hold_out_by": "file", "validation_size": 6, "seq_length": 128}
FORMS = [
    {"spy": False},
    {"fim_rate": 0.7},
    {"fim_rate": 0.7, "repo_context": True},
    {"repo_context": True, "spy": True},
]


def typist_of(model, max_new_tokens=64):
    return Typist(
        Generator(find_model(str(model)), False), policy_of(), Sampling(max_new_tokens=max_new_tokens)
    )


def typed_alone(typist, gaps):
    return [
        line for of_file in by_file(gaps) for line in typist.type_gaps(of_file, [Way(False, (0.2, 0.6))])[0]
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
    assert all(len(gap.repository) > 1 for gap in gaps)
    if "fim_rate" in form:
        assert "Bits per byte" in codetune("evaluate", "--model", model, "--dataset", folder).ok().out


@pytest.mark.slow
@pytest.mark.parametrize("form", [FORMS[0], FORMS[3], FORMS[2]])
def test_the_true_continuation_scores_one(codetune, make_shards, learn, monkeypatch, form):
    final = learn(make_shards(RECORDS[:8], **HELD_OUT, **form), steps=1)
    source = tiny.write_jsonl("all.jsonl", RECORDS)
    wholes = {(record["repo"], record["path"]): record["content"] for record in RECORDS}
    asked = []
    honest = Completer.complete

    def complete(completer, code, *more):
        asked.append(code)
        return honest(completer, code, *more)

    def oracle(generator, request, sampling, on_text):
        code = asked[-1]
        whole = wholes[code.repo, code.path]
        rest = "".join(request.constraint.starts) + whole[len(code.prefix) :]
        if generator.traits.spy:
            read = generator.text_of(Prompter(generator).code(Code(code.prefix)).request.ids)
            rest = spy.encode(whole)[len(read) :]
        any(on_text(character, 1.0) for character in rest)
        return Ending(1, True)

    monkeypatch.setattr(Completer, "complete", complete)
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
    assert (scores["right"], scores["edit_similarity_alone"]) == (1, 1), Path(scores["samples"]).read_text()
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
    # With the repository, its counts let even the untrained model write much of these lines.
    gain, low, _ = tuned["differences"]["characters_saved_alone"]
    assert low > 0
    assert gain == pytest.approx(tuned["characters_saved_alone"] - base["characters_saved_alone"])
    assert outcome.err.count("was trained on") == 1
    assert (tuned["gaps"], tuned["verdicts"]["edit_similarity_alone"]) == (18, "better")

    # A rehearsal must tell the same as decoding does, for each of several confidences at once.
    gaps = read_gaps(str(source), 40, 0, ignore_progress)
    typist = typist_of(final)
    typed = typed_alone(typist, gaps)
    decoded = [without_layout(typist.whole_line(gap, False)) == without_layout(gap.middle) for gap in gaps]
    assert [line.is_exact for line in typed] == decoded
    assert 0 < sum(decoded) < len(gaps)


@pytest.mark.thorough
def test_the_typist_saves_what_one_at_the_server_does(make_shards, learn):
    final = learn(make_shards(RECORDS[:9], **HELD_OUT | {"validation_size": 1}, spy=False), steps=60)
    gaps = read_gaps(str(tiny.write_jsonl("some.jsonl", RECORDS[6:12])), 24, 0, ignore_progress)
    typed = typed_alone(typist_of(final), gaps)
    for least in (0.2, 0.6):
        typing = Typing(gaps, typed, least)
        with serving(final, min_confidence=least) as client:
            assert type_through_infill(client, gaps) == (typing.characters_saved().value, typing.right())
    assert 0 < Typing(gaps, typed, 0.2).right() < typing.right()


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
    assert {gap.path for gap in gaps} == {name}
    assert gaps[-1].line == last_line
    assert not any(re.search("some|more|stars|these", gap.middle) for gap in gaps)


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
    typist = typist_of(model, max_new_tokens=8)
    gap = Gap(None, "a.py", text[:10], "first_0 + second", text[26:], [])

    def bits_beside(other):
        repository = (CodeFile("a.py", text), CodeFile("b.py", other))
        ((typed,),) = typist.type_gaps([replace(gap, repository=repository)], [Way(True, [0.5])])
        return typed.bits

    assert bits_beside(text) == bits_beside("") > bits_beside(text.replace("value", "other"))


def test_the_bits_of_a_text_are_a_plain_models_for_every_token_that_finishes_it(model):
    generator = Generator(find_model(str(model)), False)
    ids = generator.encoder.encode([tiny.program(3, 1)])[0].tolist()
    plain = AutoModelForCausalLM.from_pretrained(model)
    texts = [generator.text_after([token]) for token in range(plain.config.vocab_size)]
    rivals = 0
    for cut in (30, 40, 20, 25, 35):  # The later ones find a part of their prompt in the cache.
        *firsts, last = ids[cut : cut + 5]
        text = generator.text_after(firsts) + texts[last][0]
        chances = plain(torch.tensor([ids[: cut + 4]])).logits[0, cut - 1 :].softmax(1).detach().double()
        finishing = [token for token, spelled in enumerate(texts) if spelled.startswith(texts[last][0])]
        chance = chances[range(4), firsts].prod() * chances[4, finishing].sum()
        request = Request(ids[:cut], Constraint())
        with generator.rehearsing(request, ids[: cut + 6], branches=False):
            prediction = generator.predict(request, ids[cut : cut + 7], text)
        assert prediction.nats == pytest.approx(-chance.log().item(), rel=1e-4)
        rivals += len(finishing) - 1
    assert rivals
