"""The repository's counts in a model's suggestions. Its weights are random, so what is right comes from them."""

from dataclasses import replace

import pytest
import torch

from codetune.completion.code import Code
from codetune.completion.completer import Completer, Limits
from codetune.completion.policy import policy_of
from codetune.inference.generator import Generator
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from codetune.retrieval.checkout import Checkout
from tests import tiny

ABOVE = "def ship(order):\n    parcel = pack(order)\n"
LINE = "    deadline = promised(order, parcel)\n"
OTHERS = {f"m{number}.py": tiny.program(number) + ABOVE + LINE for number in range(4)}


@pytest.fixture
def completer(model):
    generator = Generator(find_model(str(model)), False)
    return Completer(generator, generator, policy_of(min_confidence=0))


@pytest.fixture
def checkout(completer, tmp_path):
    tiny.write_tree(OTHERS, tmp_path / "src")
    return Checkout(tmp_path / "src", (), completer.indexing)


def rest_of(completer, checkout, typed):
    code = Code(ABOVE + typed, "\n", path="new.py")
    return completer.complete(code, checkout and checkout.index, Limits(Sampling(max_new_tokens=40))).text


@pytest.mark.parametrize("typed", ["    dea", "    deadline = ", "    deadline = promised(or"])
def test_a_line_of_the_repository_is_finished_from_any_place(completer, checkout, typed):
    assert typed + rest_of(completer, checkout, typed) == LINE
    assert typed + rest_of(completer, None, typed) != LINE


def test_a_model_that_cannot_see_the_rest_of_a_word_does_not_write_into_it(completer, checkout):
    code = Code(ABOVE + "    dea", "dline\n", path="new.py")
    assert completer.complete(code, checkout.index, Limits(Sampling())).text == ""


def test_the_counts_follow_saved_files_and_hold_no_secret(completer, checkout):
    token = "ghp_" + "a1B2" * 9
    tiny.write_tree(
        {path: text.replace(LINE, f"    login('{token}')\n") for path, text in OTHERS.items()}, "src"
    )
    checkout.refresh()
    assert rest_of(completer, checkout, "    login(") == "'REDACTED')\n"
    assert "promised" not in rest_of(completer, checkout, "    deadline = ")


def test_the_counts_take_no_room_in_the_prompt_and_guess_for_the_decoder(completer, checkout):
    passes = []
    completer.generator.model.register_forward_hook(lambda *_: passes.append(1))
    code = Code(ABOVE + "    dea", "\n", path="new.py")
    answer = completer.complete(code, checkout.index, Limits(Sampling(max_new_tokens=40)))
    assert answer.prompt_tokens == len(completer.prompt(code, None, Sampling()).request.ids)
    assert len(passes) <= 1 + answer.tokens / 8


def test_an_editors_other_files_are_counted_and_leave_the_prompt_as_it_is(completer, checkout):
    ring = [("ring.py", "    courier = hire(label, city)\n" * 4)]
    code = Code(ABOVE + "    courier = ", "\n", ring, path="new.py")
    answer = completer.complete(code, checkout.index, Limits(Sampling(max_new_tokens=40)))
    assert answer.text == "hire(label, city)\n"
    assert answer.prompt_tokens == len(
        completer.prompt(replace(code, others=[]), None, Sampling()).request.ids
    )


def test_the_mixture_sums_to_one_and_keeps_out_what_was_ruled_out(completer, checkout):
    memory = completer.prompt(Code(ABOVE, "\n", path="new.py"), checkout.index, Sampling()).request.memory
    scores = torch.randn(completer.generator.tokenizer.size, generator=torch.Generator().manual_seed(0))
    ruled_out = int(memory.mixed([], scores).argmax())
    scores[ruled_out] = -torch.inf
    chances = memory.mixed([], scores).exp()
    assert (float(chances.sum()), float(chances[ruled_out])) == (pytest.approx(1), 0)
