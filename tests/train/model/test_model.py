import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from codetune.spy import encode
from tests import tiny
from tests.conftest import run_process, thorough
from tests.train.conftest import FROZEN, Run, load, summed_loss


def test_final_is_a_plain_model_folder_that_has_learned(train, shards):
    run = train("--epochs", 2)
    model, tokenizer = load(run.final), AutoTokenizer.from_pretrained(run.final)
    total, targets = summed_loss(model, shards.rows("validation"))
    assert run.series("eval_loss")[-1] == pytest.approx(total.item() / targets, rel=1e-5)
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0] - 0.2
    assert run.series("tokens")[-1] == 2 * shards.manifest["splits"]["train"]["tokens"]
    assert tokenizer.encode(encode(tiny.program(0))) == shards.ids(shards.kept[0])[:-1]
    assert model.config.use_cache
    assert shards.manifest["fingerprint"] in (run.final / "README.md").read_text()


def test_a_tokenizer_with_two_ids_swapped_is_refused(attempt_training, model):
    other = Path(shutil.copytree(model, "other"))
    definition = json.loads((other / "tokenizer.json").read_text())
    vocab = definition["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    attempt_training("--model", other).refused("does not fit", "preprocess --tokenizer")
    assert not Path("run").exists()


def test_an_earlier_run_is_a_model_even_for_a_shorter_tokenizer(train, make_shards):
    first = train(out="first")
    assert train("--model", "first", *FROZEN).series("eval_loss")[0] == pytest.approx(
        first.series("eval_loss")[-1]
    )
    plain = make_shards([tiny.program(number) for number in range(5)], spy=False)
    third = train("--model", "first", *FROZEN, data=plain, out="third")
    assert len(AutoTokenizer.from_pretrained(third.final)) == vocabulary_size(first)


def vocabulary_size(run):
    return len(AutoTokenizer.from_pretrained(run.final))


def test_rows_longer_than_the_context_are_refused(attempt_training, other_model):
    attempt_training("--model", other_model(max_position_embeddings=32)).refused("--seq-length 32")


def test_a_model_with_missing_weights_is_refused(attempt_training, other_model):
    file = other_model() / "model.safetensors"
    save_file({name: value for name, value in load_file(file).items() if "layers.1" not in name}, file)
    attempt_training("--model", file.parent).refused("lacks", "layers.1")


@pytest.mark.parametrize("flags", [(), thorough(("--zero", 3, "--devices", 2))])
def test_from_scratch_starts_at_chance(train, shards, flags):
    train("--epochs", 2, out="first")
    run = train("--model", "first", "--from-scratch", "--max-steps", 1, *flags)
    assert run.series("loss")[0] == pytest.approx(
        math.log(shards.manifest["tokenizer"]["vocab_size"]), rel=0.02
    )
    assert 0.01 < run.weights()["model.layers.0.mlp.up_proj.weight"].std() < 0.03


def test_remote_code_runs_only_when_the_user_names_and_trusts_the_model(
    attempt_training, other_model, monkeypatch
):
    source = other_model()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    (source / "custom.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(Path('ran').absolute())!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads((source / "config.json").read_text()) | {"model_type": "custom", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    attempt_training("--model", source).refused("--trust-remote-code")
    attempt_training("--trust-remote-code").refused("needs --model", code=2)
    assert not Path("ran").exists()
    attempt_training("--model", source, "--trust-remote-code", "--max-steps", 1).ok()
    assert Path("ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_the_new_rows_and_no_old_ones(train, other_model, shards, tied):
    source = other_model(tie_word_embeddings=tied)
    start = load(train("--model", source, *FROZEN, out="start").final)
    run = train("--model", source, "--lora-rank", 4, "--learning-rate", 0.01)
    merged, size = load(run.final), load(source).config.vocab_size
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = getattr(start, layer)().weight, getattr(merged, layer)().weight
        assert torch.equal(before[:size], after[:size])
        assert (before[size] - after[size]).abs().max() > 0.005
    total, targets = summed_loss(merged, shards.rows("validation"))
    assert run.series("eval_loss")[-1] == pytest.approx(total.item() / targets, rel=1e-4)
    following = train("--model", "run", *FROZEN, out="next")
    assert following.series("eval_loss")[0] == pytest.approx(run.series("eval_loss")[-1], rel=1e-4)


@pytest.mark.slow
def test_the_adapter_gives_the_merged_logits_in_a_new_process(train, model):
    run = train("--lora-rank", 4, "--lora-alpha", 16, "--lora-dropout", 0.1, "--learning-rate", 0.01)
    script = f"""
import peft, torch, transformers
merged = transformers.AutoModelForCausalLM.from_pretrained({str(run.final)!r})
base = transformers.AutoModelForCausalLM.from_pretrained({str(model)!r})
base.resize_token_embeddings(merged.config.vocab_size)
adapted = peft.PeftModel.from_pretrained(base, {str(run.final / "adapter")!r})
assert (adapted.peft_config["default"].lora_alpha, adapted.peft_config["default"].lora_dropout) == (16, 0.1)
ids = torch.arange(merged.config.vocab_size)[None, -100:]
torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
"""
    run_process("-c", script, command=[sys.executable]).ok()


def test_no_kernel_from_the_hub_replaces_a_layer(train, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels._kernels_kernelize", lambda *a, **k: asked.append(a)
    )
    run = train(*FROZEN)
    assert not asked
    load(run.final).train()
    assert asked  # As transformers does by default.


def test_logits_that_bf16_would_round_to_noise_are_refused_and_nothing_is_overwritten(
    attempt_training, train, other_model
):
    source = other_model("phi", tie_word_embeddings=False)
    weights = load_file(source / "model.safetensors")
    weights["lm_head.bias"] += 1000
    save_file(weights, source / "model.safetensors")
    before = train("--model", source, "--max-steps", 1)
    attempt_training("--model", source, "--precision", "bf16", "--overwrite").refused("--precision fp32")
    assert Run("run").lines == before.lines
    assert before.final.exists()
