import io
import json
import shutil
from pathlib import Path

import pytest

from codetune.completion.code import Code
from codetune.completion.prompts import Prompter
from codetune.inference.generator import Generator
from codetune.preprocess.vocabulary import find_tokenizer
from codetune.spy.prefix_state import State, advance
from tests import tiny

PROGRAM = 'def total(data, size):\n    """Add the data."""\n    if size >= 0:\n        return data\n    return None\n'
SIGNATURE = PROGRAM[: PROGRAM.index("    if")]


@pytest.fixture(scope="module", params=[True, False], ids=["spy", "plain"])
def tuned(request, make_shards, learn):
    return learn(make_shards([PROGRAM], spy=request.param, validation_size=None))


@pytest.mark.parametrize(
    "prompt", [SIGNATURE, SIGNATURE + "    ", SIGNATURE.rstrip(), "def to", SIGNATURE + "    if size >="]
)
@pytest.mark.slow
def test_the_rest_follows_wherever_the_prompt_ends(codetune, tuned, prompt):
    outcome = codetune("generate", "--model", tuned, "--prompt", prompt).ok()
    assert outcome.out == PROGRAM
    assert "Incomplete" not in outcome.err


@pytest.mark.slow
def test_the_prompt_may_be_a_file_or_a_pipe(codetune, tuned, monkeypatch):
    Path("prompt.py").write_bytes(b"\xef\xbb\xbf" + SIGNATURE.replace("\n", "\r\n").encode())
    assert codetune("generate", "--model", tuned.parent, "--prompt-file", "prompt.py").ok().out == PROGRAM
    monkeypatch.setattr("sys.stdin", io.StringIO(SIGNATURE))
    assert codetune("generate", "--model", tuned).ok().out == PROGRAM


def test_an_answer_that_is_cut_short_is_readable_and_marked(codetune, tuned):
    outcome = codetune("generate", "--model", tuned, "--prompt", "def total(", "--max-new-tokens", 12).ok()
    assert PROGRAM.startswith(outcome.out.rstrip())
    assert '"""' in outcome.out
    assert "Incomplete" in outcome.err


def test_even_an_untrained_model_writes_only_what_can_be_spy(codetune, shards, learn):
    model, texts = learn(shards, steps=1, learning_rate=0), set()
    for seed in range(8):
        flags = ("--temperature", 1, "--seed", seed, "--max-new-tokens", 60, "--json")
        answer = json.loads(codetune("generate", "--model", model, "--prompt", "def f():", *flags).ok().out)
        assert answer["text"].startswith("def f():")
        assert advance(State(), answer["raw"]) is not None
        texts.add(answer["raw"])
    assert len(texts) == 8
    raw = codetune("generate", "--model", model, "--prompt", "def f():", "--raw", "--max-new-tokens", 2).ok()
    assert raw.out.startswith("<def_stmt>f ")
    codetune("generate", "--model", model, "--prompt", "Write a sort function").refused("comment")


def test_sampling_options_need_a_temperature(codetune, model):
    codetune("generate", "--model", model, "--prompt", "x", "--top-p", 0.5).refused("--temperature", code=2)


def test_a_model_that_was_saved_again_without_its_note_still_answers_in_python(codetune, tuned):
    shutil.copytree(tuned, "saved", ignore=shutil.ignore_patterns("codetune.json"))
    assert codetune("generate", "--model", "saved", "--prompt", SIGNATURE).ok().out == PROGRAM


@pytest.mark.parametrize("spy", [True, False])
def test_a_prompt_that_ends_inside_an_idiom_is_read_as_in_training(make_shards, spy):
    folder = make_shards([tiny.program(number) for number in range(30)], spy=spy, idioms=60)
    generator, text = Generator(find_tokenizer(str(folder)), trust_remote_code=False), tiny.program(0)
    trained = folder.ids(folder.kept[0])
    for end in (index + 1 for index, character in enumerate(text) if character in "\n(."):
        ids = Prompter(generator).code(Code(text[:end])).request.ids
        assert ids == trained[: len(ids)], text[:end]
