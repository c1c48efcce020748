"""The arithmetic of training as MFU counts it: matrix products alone, with nothing for recomputing or padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from codetune.arrays import Array
from codetune.train import compat
from codetune.train.data.batches import Batch
from codetune.train.distributed.hardware import Hardware
from codetune.train.model.build import text_modules

_EAGER_SHARE_OF_PEAK = 1 / 3  # An estimate, not a measurement.
_PEAK_OF_AN_UNKNOWN_CARD = 100e12

# A product of two numbers is a multiplication and an addition. The backward pass has a product for the gradient of
# each factor that is not frozen.
_FLOPS_IF_TRAINED = 2 * 3
_FLOPS_IF_FROZEN = 2 * 2
_PRODUCTS_IN_ATTENTION = 2  # Queries with keys, and the resulting weights with values.


def expected_speed(hardware: Hardware) -> float:
    """Return the operations per second that an uncompiled run may reach on all of its GPUs."""
    peak = hardware.card.peak_flops if hardware.card else None
    return _EAGER_SHARE_OF_PEAK * (peak or _PEAK_OF_AN_UNKNOWN_CARD) * hardware.devices


@dataclass(frozen=True)
class Flops:
    per_token: float  # In the layers.
    per_target: float  # In the head.
    per_pair: float  # For one token attending to another, in one layer.
    windows: list[float]  # How far back each layer looks.

    @classmethod
    def of(cls, model: Any) -> "Flops":
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 0)  # A model without attention has none.
        head_width: float = getattr(config, "head_dim", 0)
        if not head_width:  # The heads then divide the hidden state among them.
            head_width = getattr(config, "hidden_size", 0) / max(heads, 1)
        output = model.get_output_embeddings()
        return cls(
            per_token=_flops_in_layers(model),
            per_target=_flops_of(getattr(output, "original_module", output).weight),
            per_pair=_FLOPS_IF_TRAINED * _PRODUCTS_IN_ATTENTION * heads * head_width,
            windows=_attention_windows(config),
        )

    def __call__(self, batch: Batch) -> float:
        if batch.is_filler:
            return 0.0
        attention = self._attention(batch.piece_lengths)
        return self.per_token * batch.size + self.per_target * batch.trained + attention

    def for_each_token(self, length: int) -> float:
        """Return the mean over a piece of this length, all of which is trained."""
        return self.per_token + self.per_target + self._attention(np.array([length])) / length

    def _attention(self, piece_lengths: Array) -> float:
        """Return attention's operations in all layers. A piece's nth token sees n tokens, or at most the window."""
        lengths = piece_lengths[:, None]
        most_seen = np.minimum(lengths, self.windows)
        while_filling = most_seen * (most_seen + 1) / 2
        once_full = (lengths - most_seen) * most_seen
        return self.per_pair * float((while_filling + once_full).sum())


def _flops_in_layers(model: Any) -> float:
    """Return one token's operations in all matrices but the embeddings and the head."""
    config = model.config.get_text_config()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    outside = {id(weight) for layer in ends for weight in layer.parameters()}
    text_parts = text_modules(model)
    decoder = text_parts[0] if text_parts else model
    total = 0.0
    for weight in decoder.parameters():
        shape = compat.full_shape(weight)
        if len(shape) < 2 or id(weight) in outside:
            continue
        share_used = 1.0
        is_stack_of_experts = len(shape) == 3 and hasattr(config, "num_experts_per_tok")
        if is_stack_of_experts:
            share_used = config.num_experts_per_tok / shape[0]
        total += _flops_of(weight) * share_used
    return total


def _attention_windows(config: Any) -> list[float]:
    """Return how far back each layer looks. Layers with linear attention have no pairs, and are left out."""
    window = getattr(config, "sliding_window", None) or np.inf
    layers = getattr(config, "num_hidden_layers", 0)
    # If the config names no kinds, its one window holds for every layer.
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    return [window if kind == "sliding_attention" else np.inf for kind in kinds if "linear" not in kind]


def _flops_of(weight: Any) -> int:
    """Return one token's operations in a matrix. A quantised one is packed, and keeps its true shape apart."""
    quantized = getattr(weight, "quant_state", None)
    shape = quantized.shape if quantized else compat.full_shape(weight)
    return int(shape.numel()) * (_FLOPS_IF_TRAINED if weight.requires_grad else _FLOPS_IF_FROZEN)
