"""Every use of the internals of peft and bitsandbytes in loading a model."""

from typing import Any

from codetune.errors import CodetuneError


def dequantized_weight(layer: Any) -> Any:
    from peft.utils.integrations import dequantize_module_weight

    weight = dequantize_module_weight(layer)
    if tuple(weight.shape) != (layer.out_features, layer.in_features):
        raise CodetuneError(
            "This version of peft does not unpack 4-bit weights as codetune needs. "
            "Install the version that codetune's constraints.txt names."
        )
    return weight


def set_compute_type(layer: Any, dtype: Any) -> None:
    """Make a layer of bitsandbytes compute in `dtype`, whatever type it was saved with."""
    layer.compute_dtype = dtype
    layer.compute_type_is_set = True
    layer.support_avx512bf16_for_cpu = False  # Or evaluating would repack the weights for inference alone.


def trainable_token_layers(model: Any) -> list[Any]:
    """Return the layers in which peft trains single rows of the embeddings."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    return [module for module in model.modules() if isinstance(module, TrainableTokensLayer)]


def trained_token_ids(indices: Any) -> list[int]:
    """Flatten a config's `trainable_token_indices`, which is None, one list, or a list for each layer."""
    if isinstance(indices, dict):
        return [number for of_layer in indices.values() for number in of_layer]
    return list(indices or [])


def adapter_layers(model: Any) -> list[Any]:
    """Return every layer that peft can merge into the one beneath it."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
