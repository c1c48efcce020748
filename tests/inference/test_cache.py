"""A prompt that shares its start with the last one must get the answer that a fresh model gives."""

from contextlib import suppress

import pytest
import torch

from codetune.inference.constraints import Constraint
from codetune.inference.generator import Generator
from codetune.inference.rehearsal import NotRehearsedError
from codetune.inference.requests import Request
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from tests import tiny
from tests.train.architectures import ARCHITECTURES

_HYBRID = {"layer_types": ["conv", "full_attention"], "block_ff_dim": 64}
KINDS = {name: ARCHITECTURES[name] for name in ("qwen2", "gemma3", "longrope", "gpt2", "gpt_bigcode")}
KINDS |= {"sliding": ("starcoder2", {"sliding_window": 16}), "hybrid": ("lfm2", _HYBRID)}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_the_cache_changes_no_answer(name, tokenizer, tmp_path):
    kind, changes = KINDS[name]
    folder = tiny.save_model(tmp_path / "model", tokenizer, kind, initializer_range=0.5, **changes)
    generator = Generator(find_model(str(folder)), False)
    ids = generator.encoder.encode([tiny.program(1, 2)])[0].tolist()
    plain = Generator(find_model(str(folder)), trust_remote_code=True)  # Which gets no cache.
    cached = []
    for prompt in (ids[:50], ids[:80], ids[:80], ids[:40], ids[5:60]):
        request = Request(prompt, Constraint())
        cached.append(
            generator.stream(request, Sampling(max_new_tokens=1), lambda text, chance: False).cached
        )
        sampling = Sampling(max_new_tokens=12)
        assert generator.generate([request], sampling) == plain.generate([request], sampling)
    assert cached == ([0] * 5 if name in ("longrope", "hybrid") else [0, 50, 79, 39, 0])


@pytest.mark.parametrize("name", KINDS)
def test_answers_that_share_a_rehearsal_are_those_of_a_plain_model(name, tokenizer, tmp_path):
    kind, changes = KINDS[name]
    folder = tiny.save_model(tmp_path / "model", tokenizer, kind, initializer_range=0.5, **changes)
    generator = Generator(find_model(str(folder)), False)
    plain = Generator(find_model(str(folder)), trust_remote_code=True)
    ids = generator.encoder.encode([tiny.program(1, 2)])[0].tolist()
    prompts = [ids[:30], ids[:31], ids[:60], ids[:45] + ids[:3], ids[:20]]
    requests = [Request(prompt, Constraint()) for prompt in prompts]
    sampling = Sampling(max_new_tokens=6)
    replies = {}
    with generator.rehearsing(requests[0], ids[:70], branches=True) as catch_up:
        passes = []
        generator.model.register_forward_hook(lambda *_: passes.append(1))
        while len(replies) < len(requests):
            catch_up()
            for number, request in enumerate(requests):
                with suppress(NotRehearsedError):
                    replies[number] = generator.generate([request], sampling)
    assert replies == {number: plain.generate([request], sampling) for number, request in enumerate(requests)}
    assert (len(passes) <= 6) == (name in ("qwen2", "gpt2", "gpt_bigcode"))


@pytest.mark.parametrize(
    "drawing", [{"repetition_penalty": 1.3}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}]
)
def test_a_lone_request_is_drawn_as_transformers_draws_it(model, drawing):
    replies = []
    for has_cache in (True, False):
        generator = Generator(find_model(str(model)), trust_remote_code=not has_cache)
        request = Request(generator.encoder.encode([tiny.program(1, 1)])[0].tolist(), Constraint())
        generator.warm_up()
        torch.manual_seed(0)
        replies.append(generator.generate([request], Sampling(max_new_tokens=30, **drawing))[0])
    assert replies[0] == replies[1]


def test_going_back_and_forth_between_two_files_reads_neither_again(model):
    generator = Generator(find_model(str(model)), False)
    plain = Generator(find_model(str(model)), trust_remote_code=True)
    first, second = (ids.tolist() for ids in generator.encoder.encode([tiny.program(n, 4) for n in (1, 2)]))
    second = first[:20] + second
    sampling = Sampling(max_new_tokens=8)
    cached = []
    for ids in (first[:200], second[:200], first[:200], second[:200]):
        request = Request(ids, Constraint())
        cached.append(generator.stream(request, sampling, lambda text, chance: False).cached)
        assert generator.generate([request], sampling) == plain.generate([request], sampling)
    assert cached[2:] == [199, 199]


def test_an_answer_that_is_typed_on_takes_few_passes(tokenizer, tmp_path):
    generator = Generator(find_model(str(tiny.save_model(tmp_path, tokenizer, initializer_range=0.5))), False)
    ids = generator.encoder.encode([tiny.program(1, 1)])[0].tolist()
    first = generator.generate([Request(ids, Constraint())], Sampling(max_new_tokens=16))[0].ids
    read = []
    generator.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel())
    )
    second = generator.generate([Request(ids + first[:1], Constraint())], Sampling(max_new_tokens=15))[0].ids
    assert (second, read) == (first[1:], [8, 7])
