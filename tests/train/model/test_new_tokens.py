"""The rows of tokens that are new to the model."""

import pytest
import torch
from tokenizers import Tokenizer

from codetune.spy.grammar import PLACEHOLDERS
from tests.conftest import thorough
from tests.train.conftest import FROZEN, load, summed_loss

pytestmark = pytest.mark.slow


def first_new_id(shards):
    return shards.tokenizer.token_to_id(next(iter(PLACEHOLDERS)))


def assert_grown(source, final):
    before, after = load(source), load(final)
    old, new = (Tokenizer.from_file(str(folder / "tokenizer.json")) for folder in (source, final))
    size = old.get_vocab_size()
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        rows, grown = getattr(before, layer)().weight, getattr(after, layer)().weight
        assert len(grown) == max(len(rows), size + len(PLACEHOLDERS))
        assert torch.equal(grown[:size], rows[:size])
        for token, text in PLACEHOLDERS.items():
            spaced, bare = (rows[old.encode(form).ids].mean(0) for form in (text, text.strip(" ")))
            torch.testing.assert_close(grown[new.token_to_id(token)], (spaced + bare) / 2)
    assert (after.lm_head.weight is after.get_input_embeddings().weight) == before.config.tie_word_embeddings


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("rows", [400, 410, 600])
def test_new_rows_start_from_their_text_and_old_rows_stay(train, other_model, tied, rows):
    source = other_model(tie_word_embeddings=tied, vocab_size=rows)
    assert_grown(source, train("--model", source, *FROZEN).final)


@pytest.mark.parametrize(("tied", "rows"), [(True, 600), thorough(False, 410)])
def test_new_rows_under_zero_3(train, other_model, tied, rows):
    source = other_model(tie_word_embeddings=tied, vocab_size=rows)
    assert_grown(source, train("--model", source, "--zero", 3, "--devices", 2, *FROZEN).final)


@pytest.mark.parametrize("tied", [True, False])
def test_new_rows_learn_as_a_parameter_of_their_own_would(train, other_model, shards, tied):
    source = other_model(tie_word_embeddings=tied, vocab_size=600)
    model = load(train("--model", source, *FROZEN, out="start").final)
    flags = ("--max-steps", 4, "--global-batch", 256, "--lr-scheduler", "constant", "--weight-decay", 0)
    run = train("--model", source, "--new-token-rate", 0.02, *flags)

    old, end = first_new_id(shards), first_new_id(shards) + len(PLACEHOLDERS)
    weights = {name: weight.detach().clone().requires_grad_() for name, weight in model.named_parameters()}
    new = {name: w[old:end].detach().clone().requires_grad_() for name, w in weights.items() if len(w) == 600}
    groups = [{"params": weights.values(), "lr": 1e-3}, {"params": new.values(), "lr": 0.02}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0)

    def joined():
        return weights | {n: torch.cat([weights[n][:old], new[n], weights[n][end:]]) for n in new}

    for _ in range(4):
        total, targets = summed_loss(
            lambda **inputs: torch.func.functional_call(model, joined(), kwargs=inputs), shards.rows()
        )
        (total / targets).backward()
        torch.nn.utils.clip_grad_norm_([*weights.values(), *new.values()], 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert len(new) == 2 - tied
    for name, weight in joined().items():
        torch.testing.assert_close(run.weights()[name], weight.detach(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)])
@pytest.mark.parametrize(("size", "rate"), [(0.1, 0.004), (0.5, 0.02), (0.01, 0.001)])
def test_the_default_rate_follows_the_size_of_the_old_rows(train, other_model, shards, flags, size, rate):
    """Adam's first step moves a weight by the rate. That is never less than the --learning-rate of 0.001."""
    source = other_model(initializer_range=size, tie_word_embeddings=False)
    start = train("--model", source, *FROZEN, out="start").weights()
    run = train("--model", source, "--max-steps", 1, "--weight-decay", 0, *flags)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        moved = (run.weights()[name] - start[name]).abs()
        assert moved[first_new_id(shards) :].max() == pytest.approx(rate, rel=0.01)
        assert moved[: first_new_id(shards)].max() == pytest.approx(0 if flags else 0.001, rel=0.01)


@pytest.mark.parametrize(
    "flags",
    [
        ("--zero", 2, "--devices", 2, "--offload", "--lora-rank", 2),
        ("--zero", 3, "--devices", 2),
        thorough(("--zero", 1, "--devices", 2)),
        thorough(("--zero", 3, "--devices", 2, "--offload", "--lora-rank", 2)),
    ],
)
def test_the_rate_holds_under_zero_also_where_the_ranks_do_not_divide_the_rows(train, other_model, flags):
    shape = {"hidden_size": 33, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    source = other_model(tie_word_embeddings=False, vocab_size=601, **shape)
    common = ("--model", source, "--new-token-rate", 0.02, "--max-steps", 4)
    expected = train(*common, *flags[5:], out="expected")
    train(*common, *flags).assert_like(expected, tolerance=2e-4)


def test_a_rate_for_new_tokens_needs_some(attempt_training, make_shards):
    attempt_training("--new-token-rate", 0.01, "--learning-rate", 0).refused("no effect", code=2)
