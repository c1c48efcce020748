"""Stores a model's matrices in fp16 on a CPU, and still computes in fp32.

A pass over a few tokens mostly waits for the weights to be read, so it gains from their being half as large. Weights
that were published in bf16 lose nothing that shows. int8 would be quicker still, but ruins a small model.
"""

from typing import Any

import torch

# Their code only calls its linear layers, while that of others may read a layer's weights.
_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}


class HalfLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.out_features = linear.out_features
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), linear.bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)
        return outputs


def halve_weights(model: Any) -> None:
    """Store the linear layers in fp16, if the model's family allows it and torch has FBGEMM, as it does on x86."""
    if model.config.model_type not in _FAMILIES or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    for name in names:
        model.set_submodule(name, HalfLinear(model.get_submodule(name)))
