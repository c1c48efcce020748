"""The loss and its gradient, against the model's own on each piece alone."""

import math

import pytest
import torch

from tests import tiny
from tests.conftest import thorough
from tests.train.conftest import Run, execution, load, summed_loss

GEMMA = {"head_dim": 8, "sliding_window": 8, "attn_logit_softcapping": None}
MODELS = {
    "llama": ("llama", {}),
    "biased attention": ("qwen2", {}),
    "untied": ("gpt_neox", {"tie_word_embeddings": False}),
    "absolute positions": ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "sliding window": ("mistral", {"sliding_window": 8}),
    "window only in the mask": (
        "phimoe",
        {"sliding_window": 8, "num_local_experts": 2, "router_jitter_noise": 0.0},
    ),
    "biased head": ("phi", {"tie_word_embeddings": False}),
    "eager only": ("codegen", {"tie_word_embeddings": False, "rotary_dim": 4}),
    "scaled logits": ("granite", {"logits_scaling": 4.0}),
    "capped logits": ("gemma2", GEMMA | {"final_logit_softcapping": 3.0}),
    "multiplied logits": ("cohere", {"logit_scale": 0.25}),
}


@pytest.fixture(scope="module")
def plain(make_shards):
    return make_shards([tiny.program(number, 1) for number in range(8)], spy=False, seq_length=160)


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradient_equal_the_models_own(attempt_training, other_model, plain, monkeypatch, name):
    monkeypatch.setattr("codetune.train.step.loss.LOGITS_AT_ONCE", {"cpu": 1})  # For several chunks.
    kind, changes = MODELS[name]
    source = other_model(kind, initializer_range=0.2, **changes)
    flags = ("--model", source, "--max-steps", 1, "--global-batch", 16, "--batch-size", 4)
    attempt_training(*flags, data=plain).ok()
    assert execution()["fused_loss"]
    run, model = Run("run"), load(source)

    with torch.no_grad():
        total, targets = summed_loss(model, plain.rows("validation"))
    source_bytes = sum(row["source_bytes"] for row in plain.kept if row["split"] == "validation")
    assert run.lines[0]["step"] == 0
    assert run.lines[0]["eval_loss"] == pytest.approx(total.item() / targets, rel=1e-5)
    assert run.lines[0]["eval_bits_per_byte"] == pytest.approx(
        total.item() / math.log(2) / source_bytes, rel=1e-5
    )

    total, targets = summed_loss(model, plain.rows())
    (total / targets).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert run.series("loss") == pytest.approx([total.item() / targets], rel=1e-5)
    assert run.series("grad_norm") == pytest.approx([norm.item()], rel=1e-4)


def test_whole_steps_equal_a_plain_trainers(train, model, make_shards):
    from transformers import Trainer, TrainingArguments

    data = make_shards(
        [tiny.program(number, 1) for number in range(7)], spy=False, packing="none", seq_length=256
    )
    run = train("--max-steps", 5, "--warmup", 2, data=data)
    rows = [torch.tensor(row["input_ids"]) for row in data.rows()]

    def collate(rows):
        pad = lambda value: torch.nn.utils.rnn.pad_sequence(rows, True, value)  # noqa: E731
        return {"input_ids": pad(0), "labels": pad(-100)}

    arguments = TrainingArguments(
        "plain",
        per_device_train_batch_size=4,
        max_steps=5,
        warmup_steps=2,
        learning_rate=1e-3,
        weight_decay=0.05,
        lr_scheduler_type="cosine",
        logging_steps=1,
        use_cpu=True,
        remove_unused_columns=False,
        save_strategy="no",
    )
    trainer = Trainer(load(model), arguments, collate, rows)
    trainer.train()
    for name in ("loss", "learning_rate", "grad_norm"):
        assert run.series(name) == pytest.approx(
            [line[name] for line in trainer.state.log_history[:5]], rel=1e-4
        )
    torch.testing.assert_close(load(run.final).state_dict(), trainer.model.state_dict(), atol=1e-4, rtol=0)


def test_the_shape_of_the_batch_and_recomputing_change_nothing(train):
    whole = train("--batch-size", 4, out="whole")
    train("--batch-size", 1, out="single").assert_like(whole)
    train("--gradient-checkpointing", out="recomputed").assert_like(whole)


def test_bf16_stays_close_and_keeps_fp32_weights(train):
    exact, half = train("--max-steps", 3, out="exact"), train("--max-steps", 3, "--precision", "bf16")
    assert half.series("loss") != exact.series("loss")
    for name in ("loss", "grad_norm"):
        assert half.series(name) == pytest.approx(exact.series(name), rel=0.02)
    assert {weight.dtype for weight in half.weights().values()} == {torch.float32}


def test_cross_document_attention_trains_whole_rows(train, model, plain):
    run = train("--cross-document-attention", "--max-steps", 1, "--global-batch", 16, data=plain)
    joined = [row | {"seq_lengths": [len(row["input_ids"])]} for row in plain.rows()]
    assert joined != plain.rows()
    total, targets = summed_loss(load(model), joined)
    assert run.series("loss") == pytest.approx([total.item() / targets], rel=1e-5)


HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
LEAKING = {"mamba": {"state_size": 4}, "bloom": {}, "qwen3_next": HYBRID | EXPERTS, "qwen3_5_text": HYBRID}


@pytest.fixture(scope="module")
def mixed(make_shards):
    """Long and short pieces share rows."""
    return make_shards([tiny.program(n, 1)[: 20 + 30 * n] for n in range(10)], spy=False, seq_length=96)


@pytest.mark.parametrize("kind", ["qwen3_5_text", *map(thorough, ["mamba", "bloom", "qwen3_next"])])
def test_a_model_whose_pieces_would_leak_gets_each_as_its_own_sequence(
    attempt_training, other_model, mixed, kind
):
    source = other_model(kind, initializer_range=0.2, **LEAKING[kind])
    attempt_training("--model", source, "--max-steps", 1, "--global-batch", 16, data=mixed).ok()
    assert execution()["unpacked"]
    model = load(source)
    total, targets = summed_loss(model, mixed.rows("validation"))
    assert Run("run").series("eval_loss")[0] == pytest.approx(total.item() / targets, rel=1e-5)
    total, targets = summed_loss(model, mixed.rows())
    (total / targets).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    assert Run("run").series("loss") == pytest.approx([total.item() / targets], rel=1e-5)
    assert Run("run").series("grad_norm") == pytest.approx([norm.item()], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [3, thorough(0)])
def test_ranks_with_unequal_numbers_of_passes_stay_in_step(train, other_model, mixed, stage):
    flags = ("--model", other_model("qwen3_5_text", **HYBRID), "--max-steps", 3, "--batch-size", 1)
    two = train(*flags, "--devices", 2, "--zero", stage, data=mixed)
    two.weights = load(two.final).state_dict  # ZeRO-3 saves them under other names.
    two.assert_like(train(*flags, data=mixed, out="one"))


def test_a_back_end_that_leaks_is_passed_over(train, monkeypatch):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    expected = train("--max-steps", 2, out="expected")
    monkeypatch.setitem(AttentionInterface._global_mapping, "per_piece", sdpa_attention_forward)
    train("--max-steps", 2).assert_like(expected)


@pytest.mark.parametrize("flags", [(), thorough(("--compile",))])
def test_the_routers_loss_is_added_as_the_model_adds_it(
    traced_only, attempt_training, other_model, make_shards, flags
):
    source = other_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    data = make_shards([tiny.program(0, 1)], spy=False, seq_length=256, validation_size=None)
    attempt_training("--model", source, *flags, data=data).ok()
    assert execution()["fused_loss"]
    assert execution()["compiled"] == bool(flags)
    model, ids = load(source), torch.tensor([data.rows()[0]["input_ids"]])
    (loss := model(ids, labels=ids).loss).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert Run("run").series("loss") == pytest.approx([loss.item()], rel=1e-5)
    assert Run("run").series("grad_norm") == pytest.approx([norm.item()], rel=1e-4)


def test_a_model_that_adds_another_term_keeps_its_own_loss(attempt_training, monkeypatch):
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    monkeypatch.setitem(LOSS_MAPPING, "ForCausalLM", lambda *a, **k: ForCausalLMLoss(*a, **k) + 100)
    attempt_training("--max-steps", 1).ok()
    assert not execution()["fused_loss"]
    assert Run("run").series("loss")[0] > 100


@pytest.mark.thorough
def test_compiling_changes_nothing_also_under_zero(train, attempt_training):
    flags = ("--zero", 2, "--devices", 2)
    attempt_training("--max-steps", 3, "--compile", *flags).ok()
    assert execution()["compiled_shape"]
    Run("run").assert_like(train("--max-steps", 3, out="eager"))
