"""Which precision and which cards inference takes. The cards are described, and the weights stay on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from codetune import CodetuneError
from codetune.inference import devices
from codetune.inference.generator import Generator, load_alike
from codetune.inference.half_weights import halve_weights
from codetune.models.files import find_model
from tests import tiny


@pytest.fixture
def load_on(monkeypatch):
    """Return the model and its device map, on cards whose free memory is given in bytes for each weight."""

    def run(folder, cards, has_bf16=True):
        files, maps = find_model(str(folder)), []
        weights = devices.count_parameters(files, False)

        def on_the_cpu(files, device_map, **options):
            maps.append(device_map)
            return load_pretrained(files, device_map={"": "cpu"}, **options)

        load_pretrained = devices.load_pretrained
        monkeypatch.setattr(devices, "load_pretrained", on_the_cpu)
        monkeypatch.setattr(devices, "has_native_bf16", lambda gpu: has_bf16)
        monkeypatch.setattr(devices, "has_cards", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(devices, "free_memory", lambda card: cards[card] * weights)
        return devices.load_for_inference(files, False, [5] * 8), maps[-1]

    return run


@pytest.mark.parametrize(
    ("cards", "has_bf16", "dtype", "device_map"),
    [
        ([3], True, torch.bfloat16, {"": 0}),
        ([3], False, torch.float16, {"": 0}),
        ([1.5, 1.5], True, torch.bfloat16, "auto"),
    ],
)
def test_half_precision_on_as_few_cards_as_hold_it(load_on, model, cards, has_bf16, dtype, device_map):
    loaded, placed = load_on(model, cards, has_bf16)
    assert (loaded.dtype, placed) == (dtype, device_map)
    assert not getattr(loaded, "is_quantized", False)


@pytest.mark.slow
def test_a_lora_run_that_is_too_large_runs_as_its_adapter_on_four_bits(load_on, learn, shards):
    loaded, _ = load_on(learn(shards, steps=1, lora_rank=2), [1])
    layer = loaded.model.layers[0].mlp.up_proj
    assert type(layer.base_layer).__name__ == "Linear4bit"
    assert layer.lora_B["default"].weight.any()


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="no FBGEMM")
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_weights_in_fp16_give_the_logits_of_a_plain_model(tokenizer, tmp_path, kind):
    folder = tiny.save_model(tmp_path / "model", tokenizer, kind)
    model = AutoModelForCausalLM.from_pretrained(folder).bfloat16().float()
    ids = torch.arange(40)[None]
    with torch.no_grad():
        plain = model(ids).logits
        halve_weights(model)
        assert not any(isinstance(module, torch.nn.Linear) for module in model.modules())
        torch.testing.assert_close(model(ids).logits, plain, atol=1e-5, rtol=1e-4)


def test_models_that_are_compared_all_run_in_four_bits_if_one_must(model, tokenizer, tmp_path, monkeypatch):
    large = tiny.save_model(tmp_path / "large", tokenizer, num_hidden_layers=12)
    monkeypatch.setattr(devices, "has_cards", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        devices, "free_memory", lambda card: 3 * devices.count_parameters(find_model(str(model)), False)
    )
    for other, in_four_bits in ((model, False), (large, True)):
        generators = [Generator(find_model(str(folder)), False) for folder in (model, other)]
        load_alike(generators, False)
        assert [generator.in_four_bits for generator in generators] == [in_four_bits] * 2


def test_running_keeps_cudnn_out_and_explains_a_full_card():
    with devices.running("tuned"):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    with pytest.raises(CodetuneError, match="out of memory for tuned"), devices.running("tuned"):
        raise torch.OutOfMemoryError
