import itertools
import json
import math
import shutil
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from codetune.encode.documents import StoredDocuments
from codetune.evaluate.execution import passes
from codetune.evaluate.solve import pass_at
from codetune.evaluate.tasks import Task
from tests import tiny
from tests.conftest import thorough
from tests.repositories import RECORDS
from tests.train.conftest import Run

TEXTS = [tiny.program(number) for number in range(12)]
PROMPTS = {name: f'def {name}(a, b):\n    """Give the {name}."""\n' for name in ("total", "size")}
PROGRAMS = [
    PROMPTS["total"] + "    return a + b\n\n\nprint(1)\n",
    PROMPTS["size"] + "    return a - b\n\n\nprint(2)\n",
]
TASKS = [
    {
        "task_id": f"T/{name}",
        "prompt": prompt,
        "entry_point": name,
        "test": "def check(f):\n    assert f(3, 4) == 7\n",
    }
    for name, prompt in PROMPTS.items()
]


@pytest.fixture
def evaluate(codetune):
    return lambda *flags: json.loads(codetune("evaluate", "--json", *flags).ok().out)


def test_bits_per_byte_equal_the_models_own_loss_over_the_bytes(evaluate, tokenizer, tmp_path):
    folder = tiny.save_model(tmp_path / "long", tokenizer, max_position_embeddings=1024)
    [scores] = evaluate(
        "--model", folder, "--dataset", tiny.write_jsonl("a.jsonl", ["def (:", *TEXTS]), "--limit", 4
    )
    model, encode = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder).encode
    texts = ["def (:", *TEXTS[:3]]
    sequences = [torch.tensor([[*encode(text), 0]]) for text in texts]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in sequences)
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / len("".join(texts)), rel=1e-5)
    assert scores["tokens_per_byte"] == sum(ids.numel() for ids in sequences) / len("".join(texts))


def test_plain_and_spy_models_compare_on_one_folder_as_training_judged_them(
    evaluate, codetune, shards, make_shards, learn
):
    plain = make_shards(TEXTS, spy=False)
    runs = [learn(folder, steps=5).parent for folder in (plain, shards)]
    scores = evaluate("--model", runs[0], "--model", runs[1], "--dataset", plain)
    expected = [Run(run).series("eval_bits_per_byte")[-1] for run in runs]
    assert [own["bits_per_byte"] for own in scores] == pytest.approx(expected, rel=1e-5)
    assert f"{expected[1]:.4f}" in codetune("evaluate", "--model", runs[1], "--dataset", shards).ok().out
    codetune("evaluate", "--model", runs[0], "--dataset", shards).refused("--no-spy")


@pytest.mark.parametrize("spy", [False, thorough(True)])
@pytest.mark.slow
def test_answers_end_with_their_function_and_run_only_when_allowed(
    evaluate, codetune, make_shards, learn, spy
):
    flags = (
        "--model",
        learn(make_shards(PROGRAMS, spy=spy, validation_size=None), steps=300, learning_rate=5e-3),
        "--benchmark",
        tiny.write_jsonl("t.jsonl", TASKS),
    )
    [unrun] = evaluate(*flags)
    assert (unrun["pass_at"], unrun["parses"]) == (None, 1)
    codetune("evaluate", *flags).refused("--overwrite")
    [scores] = evaluate(*flags, "--overwrite", "--allow-code-execution")
    records = [json.loads(line) for line in Path(scores["samples"]).read_text().splitlines()]
    assert [(r["task_id"], r["completion"], r["passed"]) for r in records] == [
        ("T/total", "    return a + b\n", True),
        ("T/size", "    return a - b\n", False),
    ]
    assert scores["pass_at"] == {"1": 0.5}
    assert scores["tokens_per_answer"] < 15


def test_mbpp_tasks_and_samples_that_differ_across_batches(evaluate, model):
    task = {
        "task_id": 11,
        "text": "Add.",
        "code": "",
        "test_list": ["assert add(1, 2) == 3"],
        "test_setup_code": "",
    }
    flags = (
        "--samples",
        4,
        "--batch-size",
        2,
        "--temperature",
        1,
        "--max-new-tokens",
        9,
        "--allow-code-execution",
    )
    [scores] = evaluate("--model", model, "--benchmark", tiny.write_jsonl("mbpp.jsonl", [task]), *flags)
    solutions = {json.loads(line)["solution"] for line in Path(scores["samples"]).read_text().splitlines()}
    assert len(solutions) == 4
    assert all(text.startswith('"""\nAdd.\nassert add(1, 2) == 3\n"""\n') for text in solutions)
    assert scores["pass_at"].keys() == {"1", "4"}


def test_pass_at_k_is_the_mean_over_all_draws():
    for k, passed in itertools.product((1, 2, 5), range(7)):
        draws = list(itertools.combinations([True] * passed + [False] * (6 - passed), k))
        assert pass_at(k, 6, passed) == pytest.approx(sum(map(any, draws)) / len(draws))


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        "assert 1 == 2",
        "while True: pass",
        "import time; time.sleep(99)",
        "x = bytearray(8 << 30)",
        "while True: print('x' * 999)",
        "import os; os._exit(0)",
        "raise SystemExit",
        "input()",
    ],
)
def test_a_wrong_looping_or_hungry_program_fails(program):
    assert not passes(program, 0.7)


def test_a_program_has_its_own_folder_and_leaves_no_process(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "private")
    program = "import os, subprocess\nassert 'HF_TOKEN' not in os.environ and not os.listdir()\n"
    assert passes(program + "open('left', 'w')\nsubprocess.Popen(['/bin/sleep', '987.6'])", 30)
    time.sleep(0.2)
    assert not Path("left").exists()
    assert not [p for p in psutil.process_iter(["cmdline"]) if "987.6" in (p.info["cmdline"] or [])]


def test_options_that_cannot_act_are_errors(codetune, model):
    codetune("evaluate", "--model", model).refused("--dataset", code=2)
    codetune("evaluate", "--model", model, "--dataset", "a", "--allow-code-execution").refused(
        "--benchmark", code=2
    )
    codetune("evaluate", "--model", model, "--benchmark", "a", "--samples", 5).refused(
        "--temperature", code=2
    )
    codetune("evaluate", "--model", model, "--benchmark", tiny.write_jsonl("a.jsonl", TEXTS)).refused(
        "HumanEval"
    )


def test_a_model_with_idioms_is_judged_on_its_own_tokens_whatever_the_folder(
    evaluate, shards, make_shards, learn
):
    own = make_shards(TEXTS, idioms=20, spy=True)
    model = learn(own, steps=2)
    assert evaluate("--model", model, "--dataset", shards) == evaluate("--model", model, "--dataset", own)


def test_of_a_source_with_splits_the_held_out_one_is_scored(evaluate, model):
    Path("data").mkdir()
    tiny.write_jsonl("data/train.jsonl", TEXTS[:2])
    tiny.write_jsonl("data/test.jsonl", TEXTS[2:4])
    assert evaluate("--model", model, "--dataset", "data") == evaluate(
        "--model", model, "--dataset", "data/test.jsonl"
    )


def test_a_model_with_missing_weights_gets_no_score(codetune, model, make_shards):
    file = Path(shutil.copytree(model, "part"), "model.safetensors")
    save_file({name: value for name, value in load_file(file).items() if "layers.1" not in name}, file)
    codetune("evaluate", "--model", "part", "--dataset", make_shards(TEXTS, spy=False)).refused("lacks")


def test_the_table_says_how_each_model_was_asked_and_what_was_cut_short(codetune, evaluate, model):
    (Path(shutil.copytree(model, "tuned-instruct")) / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    flags = ("--model", model, "--model", "tuned-instruct", "--benchmark", tiny.write_jsonl("t.jsonl", TASKS))
    flags += ("--max-new-tokens", 1, "--overwrite")
    outcome = codetune("evaluate", *flags).ok()
    assert "--no-chat" in outcome.err
    assert [line[-7:] for line in outcome.out.splitlines()[1:]] == ["as code", "in chat"]
    assert [(own["chat"], own["cut_short"]) for own in evaluate(*flags, "--no-chat")] == [(False, 1)] * 2


def test_right_answers_pass_in_the_shapes_that_models_give_them():
    task = Task(1, "def f():\n    pass\n", "assert f() == 1", "f")
    answer = "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\n"
    answer += "class A:\n    b: int = 1\ndef f():\n    return A().b\n"
    assert passes(task.solution_in_answer(f"Here:\n```python\n{answer}```") + task.tests, 30)
    own = "def f():\n    return 1\n"
    for rest in ("```\nThis", "class Test("):
        assert Task(1, "", "", None).solution_in_code(own + rest) == own


@pytest.mark.parametrize(("stops", "is_chat"), [([0], False), ([0, 2], True)])
def test_a_model_with_a_template_converses_only_if_it_stops_where_a_turn_ends(
    evaluate, model, stops, is_chat
):
    folder = Path(shutil.copytree(model, "coder"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    flags = ("--model", folder, "--benchmark", tiny.write_jsonl("t.jsonl", TASKS), "--max-new-tokens", 1)
    assert evaluate(*flags)[0]["chat"] is is_chat


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", [{"repo_context": True}, {"packing": "concat"}, {"spy": True}, {"fim_rate": 0.5}]
)
def test_train_and_evaluate_print_the_same_bits_per_byte(codetune, make_shards, form):
    folder = make_shards(RECORDS[:12], **{"spy": False} | form)
    trained = json.loads(
        codetune("train", "--shards", folder, "--max-steps", 2, "--precision", "fp32", "--json").ok().out
    )
    (scores,) = json.loads(
        codetune("evaluate", "--model", "checkpoints", "--dataset", folder, "--json").ok().out
    )
    assert scores["bits_per_byte"] == pytest.approx(trained["eval_bits_per_byte"], rel=1e-5)


def test_the_names_of_repositories_and_files_are_not_scored(make_shards):
    folder = make_shards(RECORDS[:12], spy=False, repo_context=True, seq_length=256)
    pieces = StoredDocuments(str(folder)).scored_pieces()
    masked = "".join(folder.tokenizer.decode(ids[~mask].tolist()) for ids, mask in pieces)
    held_out = [row for row in folder.kept if row["split"] == "validation"]
    assert set(masked.split()) == {row[name] for row in held_out for name in ("repo", "path")}
