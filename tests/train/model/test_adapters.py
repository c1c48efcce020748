"""QLoRA, and adapters as models of their own, against peft and bitsandbytes used plainly."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import tiny
from tests.conftest import thorough
from tests.train.conftest import Run, load, summed_loss

pytestmark = pytest.mark.slow

NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
LORA = ("--lora-rank", 4, "--learning-rate", 1e-2, "--max-steps", 4, "--save-every", 2)
QLORA = (*LORA, "--quantize", "4bit")


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def base(request, other_model):
    return other_model(hidden_size=64, tie_word_embeddings=request.param, initializer_range=0.1)


def loss_of(model, shards):
    with torch.no_grad():
        total, targets = summed_loss(model, shards.rows("validation"))
    return pytest.approx(total.item() / targets, rel=1e-4)


def quantized(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    return model


def test_qlora_trains_on_rounded_weights_and_merges_into_the_exact_ones(train, base, shards):
    run = train("--model", base, *QLORA)
    rounded = quantized(base, quantization_config=NF4)
    rounded.resize_token_embeddings(len(run.weights()["model.embed_tokens.weight"]))
    assert run.series("eval_loss")[-1] == loss_of(
        peft.PeftModel.from_pretrained(rounded, run.final / "adapter"), shards
    )
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0]
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(run.final / "adapter").merge_and_unload()
    torch.testing.assert_close(load(run.final).state_dict(), merged.state_dict())
    assert "quantization_config" not in json.loads((run.final / "config.json").read_text())
    train("--model", base, *QLORA, "--resume-from", "run/checkpoint-2", out="resumed").assert_like(
        run, tolerance=0
    )


@pytest.mark.parametrize("stage", [2, thorough(0)])
def test_qlora_on_two_ranks_is_the_same(train, other_model, stage):
    flags = ("--model", other_model(hidden_size=64), *QLORA)
    train(*flags, "--devices", 2, "--zero", stage).assert_like(train(*flags, out="one"), tolerance=1e-3)


@pytest.mark.thorough
def test_lora_in_half_precision_loads_in_parts_under_zero_3(train):
    flags = (*LORA, "--precision", "bf16", "--devices", 2)
    assert train(*flags, "--zero", 3).series("loss") == pytest.approx(
        train(*flags, "--zero", 2, out="two").series("loss"), rel=0.01
    )


def test_a_model_that_is_already_quantised_gets_its_final(train, attempt_training, base, shards):
    shutil.copytree(base, "small", ignore=shutil.ignore_patterns("*.safetensors"))
    quantized(base, quantization_config=NF4).save_pretrained("small")
    attempt_training("--model", "small").refused("--lora-rank", code=2)
    run = train("--model", "small", *LORA)
    assert run.series("eval_loss")[-1] == loss_of(load(run.final), shards)
    assert run.series("loss") == pytest.approx(train("--model", base, *QLORA, out="own").series("loss"))
    train("--model", run.final / "adapter", "--max-steps", 1, out="whole")


def test_what_cannot_be_quantised_or_merged_is_refused_at_the_start(attempt_training, other_model):
    attempt_training("--quantize", "4bit").refused("--lora-rank", code=2)
    attempt_training(*QLORA, "--zero", 3).refused("--zero 2", code=2)
    source = other_model(quantization_config={"quant_method": "gptq", "bits": 4})
    attempt_training("--model", source, *LORA).refused("gptq", "--quantize 4bit")


def test_an_adapter_stands_alone_and_is_small(train, codetune, base, shards):
    usual = os.umask(0o002)
    run = train("--model", base, *LORA)
    os.umask(usual)
    adapter = run.final / "adapter"
    assert run.series("eval_loss")[-1] == loss_of(
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter), shards
    )
    assert max(map(len, load_file(adapter / "adapter_model.safetensors").values())) < 200
    assert {path.stat().st_mode & 0o777 for path in run.path.rglob("*.safetensors")} == {0o664}
    outputs = {
        codetune("generate", "--model", model, "--prompt", "def f", "--max-new-tokens", 8, "--temperature", 0)
        .ok()
        .out
        for model in (run.final, adapter, run.path / "checkpoint-4")
    }
    for file in [*adapter.glob("tokenizer*"), adapter / "codetune.json"]:  # As the first release left it.
        file.unlink()
    flags = ("--prompt", "def f", "--max-new-tokens", 8)
    assert outputs == {codetune("generate", "--model", adapter, *flags).ok().out}
    codetune("generate", "--model", adapter.rename("alone"), *flags).refused("tokenizer")


@pytest.mark.parametrize("flags", [(), LORA, thorough(QLORA)])
def test_training_goes_on_from_an_adapter(train, attempt_training, base, shards, make_shards, flags):
    first = train("--model", base, *(flags or LORA), out="first")
    chat = make_shards(
        [{"prompt": f"{n}", "response": "b"} for n in range(9)],
        tokenizer=str(shards.path),
        template="Q: {prompt}{response}",
    )
    more = make_shards([tiny.program(n) for n in range(20, 30)], tokenizer=str(shards.path), idioms=0)
    adapter = first.final / "adapter"
    attempt_training("--model", adapter, "--lora-rank", 8).refused("--lora-rank 4", code=2)
    same = train("--model", adapter, *(flags or ("--max-steps", 1)), out="same")
    assert same.series("eval_loss")[0] == pytest.approx(first.series("eval_loss")[-1], rel=1e-4)
    run = train("--model", adapter, "--shards", chat, *(flags or ("--max-steps", 1)), data=more)
    assert shards.manifest["fingerprint"] in (run.final / "README.md").read_text()
    if flags:
        alone = peft.AutoPeftModelForCausalLM.from_pretrained(run.final / "adapter").merge_and_unload()
        torch.testing.assert_close(load(run.final).state_dict(), alone.state_dict())


@pytest.mark.parametrize("whole", [None, ["lm_head"]])
@pytest.mark.parametrize("flags", [("--max-steps", 1), LORA])
def test_another_tools_adapter_is_a_model(train, attempt_training, other_model, make_shards, whole, flags):
    source, data = (
        other_model(tie_word_embeddings=False),
        make_shards([tiny.program(n) for n in range(9)], spy=False),
    )
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], init_lora_weights=False, modules_to_save=whole, task_type="CAUSAL_LM"
    )
    theirs = peft.get_peft_model(load(source), config)
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    theirs.save_pretrained("theirs")
    run = train("--model", "theirs", *flags, data=data)
    assert run.series("eval_loss")[0] == loss_of(theirs, data)
    assert Run("run").series("eval_loss")[-1] == loss_of(load(run.final), data)
    Path(source).rename("gone")
    attempt_training("--model", "theirs", out="again").refused("adapter_config.json")


@pytest.mark.parametrize("flags", [("--lora-rank", 4), ()])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": "pissa"},
        {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": "olora"},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_is_carried_on_predicts_as_it_did(train, other_model, make_shards, options, flags):
    base = other_model(initializer_range=0.2)
    adapted = peft.get_peft_model(
        load(base), peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, **options)
    )
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained("adapter")
    data = make_shards([tiny.program(number) for number in range(6)])
    run = train("--model", "adapter", "--learning-rate", 0, "--max-steps", 1, *flags, data=data)
    ids = torch.tensor([data.rows()[0]["input_ids"]])
    torch.testing.assert_close(load(run.final)(ids).logits, adapted(ids).logits, atol=1e-3, rtol=0)
