"""Weights in 4 bits through bitsandbytes, as in QLoRA (Dettmers et al., arXiv:2305.14314)."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from codetune.errors import CodetuneError
from codetune.models import peft_compat


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise CodetuneError("Quantised weights need bitsandbytes. Install codetune's extra, [quantize].")


def nf4(dtype: torch.dtype) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def compute_in(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Make quantised layers compute in `dtype`, since a model that was saved quantised names a type of its own."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "compute_dtype")]
    for layer in layers:
        peft_compat.set_compute_type(layer, dtype)


def dequantized(model: Any, keep: Callable[[torch.Tensor], torch.Tensor] = lambda weight: weight) -> Any:
    """Unpack a quantised model a layer at a time. `keep` may swap each unpacked matrix for a copy on disk."""
    dtype = model.get_input_embeddings().weight.dtype
    for name, layer in list(model.named_modules()):
        if type(layer).__module__.startswith("bitsandbytes"):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            plain.weight = torch.nn.Parameter(keep(peft_compat.dequantized_weight(layer).to(dtype)))
            plain.bias = layer.bias
            model.set_submodule(name, plain)
    # The weights move to a new model, which has nothing left of the quantisation.
    config = model.config
    del config.quantization_config
    with torch.device("meta"):
        fresh = type(model)(config)
    fresh.load_state_dict(model.state_dict(), assign=True)
    for name, buffer in model.named_buffers():  # A state dict omits those that are not persistent.
        owner, _, own_name = name.rpartition(".")
        setattr(fresh.get_submodule(owner), own_name, buffer)
    fresh.tie_weights()
    fresh.generation_config = model.generation_config
    return fresh.eval()
