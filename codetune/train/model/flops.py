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


def expected_speed(hardware: Hardware) -> float:
    """Return the operations per second that an uncompiled run may reach on all of its GPUs."""
    peak = hardware.card.peak_flops if hardware.card else None
    return _EAGER_SHARE_OF_PEAK * (peak or _PEAK_OF_AN_UNKNOWN_CARD) * hardware.devices


@dataclass(frozen=True)
class Flops:
    per_token: float  # In the layers: 6 for each trained weight, and 4 for a frozen one.
    per_target: float  # In the head.
    per_pair: float  # For one token attending to another, in one layer.
    windows: list[float]  # How far back each layer looks.

    @classmethod
    def of(cls, model: Any) -> "Flops":
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 0)
        layers = getattr(config, "num_hidden_layers", 0)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        outside = {id(weight) for layer in ends for weight in layer.parameters()}
        per_token = 0.0
        decoder = (text_modules(model) or [model])[0]
        for weight in decoder.parameters():
            shape = compat.full_shape(weight)
            if len(shape) > 1 and id(weight) not in outside:
                # A stack of matrices holds all experts, of which a token meets a few.
                used = getattr(config, "num_experts_per_tok", 0) / shape[0] if len(shape) == 3 else 0
                per_token += _flops_of(weight) * (used or 1)
        width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) / max(heads, 1)
        window = getattr(config, "sliding_window", None) or np.inf
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        windows = [
            window if kind == "sliding_attention" else np.inf for kind in kinds if "linear" not in kind
        ]
        head = getattr(ends[1], "original_module", ends[1])
        return cls(per_token, _flops_of(head.weight), 12 * heads * width, windows)

    def __call__(self, batch: Batch) -> float:
        if batch.is_filler:
            return 0.0
        attention = self._attention(batch.piece_lengths)
        return self.per_token * batch.size + self.per_target * batch.trained + attention

    def for_each_token(self, length: int) -> float:
        """Return the mean over a piece of this length, all of which is trained."""
        return self.per_token + self.per_target + self._attention(np.array([length])) / length

    def _attention(self, piece_lengths: Array) -> float:
        lengths = piece_lengths[:, None]
        seen = np.minimum(lengths, self.windows)  # By the last token of each piece, in each layer.
        pairs = float((seen * (seen + 1) / 2 + (lengths - seen) * seen).sum())
        return self.per_pair * pairs


def _flops_of(weight: Any) -> int:
    packed = getattr(weight, "quant_state", None)
    return (packed.shape if packed else compat.full_shape(weight)).numel() * (
        6 if weight.requires_grad else 4
    )
