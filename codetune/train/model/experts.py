"""Half precision for a mixture of experts whose weights are fp32.

Autocast does not know the grouped matrix product, and transformers computes it in the weights' type.
"""

import functools
from typing import Any

import torch


def compute_experts_in(model: torch.nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        if hasattr(module, "num_experts") and any(p.dim() == 3 for p in module.parameters(recurse=False)):
            module.forward = functools.partial(_forward, module, dtype)


def _forward(module: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(_WithCastWeights(module, dtype), *args, **kwargs)


class _WithCastWeights:
    def __init__(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        self._module = module
        for name, weight in module.named_parameters(recurse=False):
            setattr(self, name, weight.to(dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
