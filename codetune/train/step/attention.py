"""The attention back ends that keep packed pieces apart, fastest first. To add one, add it to BACKENDS.

Each takes a batch flattened to one row, with the pieces' lengths. The fallback is the model's own attention, which
takes rows side by side and builds a dense mask from the restarting positions.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from codetune.arrays import offsets
from codetune.models.loading import without_cudnn_attention
from codetune.train import compat
from codetune.train.data.batches import Batch
from codetune.train.distributed.hardware import Hardware
from codetune.train.step.blockwise import BLOCK, attend_blockwise
from codetune.train.step.device import to_device

Arguments = dict[str, Any]

# What a layer may ask of its attention beyond a causal window, by transformers' name for it.
FEATURES = {
    "dropout": "dropout",
    "softcap": "a soft cap",
    "s_aux": "sinks",
    "position_bias": "a position bias",
}

# torch 2.11 takes grouped heads without being told, and has no such argument.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class PiecesLostError(Exception):
    """The model does not hand our arguments on to its attention."""


@dataclass(frozen=True)
class AttentionBackend:
    name: str  # In transformers' AttentionInterface.
    piece_inputs: Callable[[Batch, torch.device], Arguments] | None = None  # None for the model's own.
    kernel: Callable[..., tuple[torch.Tensor, None]] | None = None  # None if transformers has it.
    features: tuple[str, ...] = ()
    why_unavailable: Callable[[Any, Hardware], str | None] = lambda model, hardware: None

    def inputs(self, batch: Batch, device: torch.device) -> tuple[Arguments, Any]:
        """Return the arguments for the model, and the labels in the same shape, which stay on the host."""
        rows = 1
        if not self.piece_inputs:  # The model's own attention takes rows side by side, padded to one length.
            rows = len(batch.row_lengths)
            batch = batch.filled(rows, int(batch.row_lengths.max()))
        inputs: Arguments = {
            "input_ids": to_device(batch.tokens.reshape(rows, -1), device),
            "position_ids": to_device(batch.positions.reshape(rows, -1), device),
            "use_cache": False,
        }
        if self.piece_inputs:
            inputs |= self.piece_inputs(batch, device)
        return inputs, batch.labels.reshape(rows, -1)


def features_in(arguments: dict[str, Any]) -> set[str]:
    return {name for name in FEATURES if isinstance(arguments.get(name), torch.Tensor) or arguments.get(name)}


def _varlen_inputs(batch: Batch, device: torch.device) -> Arguments:
    """Return the arguments that tell a flash kernel where each piece starts."""
    starts = compat.mark_dynamic(to_device(offsets(batch.piece_lengths).astype(np.int32), device))
    # The kernel needs only an upper bound on a piece's length. The longest row is one that stays fixed when compiled.
    longest = int(batch.row_lengths.max())
    return {
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _needs_ampere(model: Any, hardware: Hardware) -> str | None:
    if not hardware.card or hardware.card.capability < (8, 0):
        return "it needs a GPU of the Ampere generation or later"
    return "it needs half precision" if hardware.precision == "fp32" else None


def _flash_package(
    version: int, is_installed: Callable[[], bool], features: tuple[str, ...]
) -> AttentionBackend:
    """Return the back end for a flash-attn package, which transformers calls by itself."""
    name = f"flash_attention_{version}"

    def why_unavailable(model: Any, hardware: Hardware) -> str | None:
        if reason := _needs_ampere(model, hardware):
            return reason
        if not is_installed():
            return "it is not installed"
        return None if compat.takes_flash_package(model, name) else "the model does not take it"

    return AttentionBackend(name, _varlen_inputs, features=features, why_unavailable=why_unavailable)


def _attend_varlen(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attend with the FlashAttention-2 kernel that ships with torch."""
    starts, longest, window = map(kwargs.get, ("cu_seq_lens_q", "max_length_q", "sliding_window"))
    if starts is None or longest is None or attention_mask is not None:
        raise PiecesLostError
    if features_in(kwargs):
        raise ValueError("varlen_attn has no dropout, soft cap, sinks or position bias.")
    device = query.device.type  # Autocast does not know this operator, and rotary embeddings give fp32.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (_by_token(states, dtype) for states in (query, key, value))
    tokens_back = window - 1 if window else -1  # To the kernel, -1 means no limit.
    options: Arguments = {"scale": kwargs.get("scaling"), "window_size": (tokens_back, 0), **_GROUPED}
    output: Any = varlen_attn(query, key, value, starts, starts, longest, longest, **options)
    return output.unsqueeze(0), None


def _by_token(states: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Turn (1, heads, tokens, width) into a contiguous (tokens, heads, width)."""
    _, heads, tokens, width = states.shape
    return states.transpose(1, 2).to(dtype).reshape(-1).view(tokens, heads, width)


@dataclass(frozen=True)
class _PieceLengths:
    """Hides the lengths from torch.compile, which would otherwise compile again for each batch's."""

    values: list[int]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_per_piece(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    piece_lengths: _PieceLengths | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attend once for each piece: with transformers' own sdpa, or blockwise where that is faster."""
    if piece_lengths is None or attention_mask is not None:
        raise PiecesLostError
    window = kwargs.get("sliding_window")
    outputs = []
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda:  # Without flash attention, as on a T4, only the quadratic kernel takes grouped heads.
        key = repeat_kv(key, groups)
        value = repeat_kv(value, groups)
        groups = 1
    layer: Any = SimpleNamespace(is_causal=True, num_key_value_groups=groups)  # It stands in for `module`.
    pieces = (states.split(piece_lengths.values, dim=2) for states in (query, key, value))
    with without_cudnn_attention():
        for piece_query, piece_key, piece_value in zip(*pieces, strict=True):
            length = piece_query.shape[2]
            mask = None
            if window and length > window:
                mask = query.new_ones(1, 1, length, length, dtype=torch.bool).tril().triu(1 - window)
            is_plainly_causal = mask is None and not features_in(kwargs)
            if query.is_cpu and length > BLOCK and is_plainly_causal:
                output = attend_blockwise(piece_query, piece_key, piece_value, kwargs.get("scaling"))
            else:
                output, _ = sdpa_attention_forward(layer, piece_query, piece_key, piece_value, mask, **kwargs)
            outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


@dataclass(frozen=True)
class Survey:
    """What the model's layers ask of their attention."""

    features: set[str] = field(default_factory=set)
    windows: set[int | None] = field(default_factory=set)


def _take_survey(
    module: torch.nn.Module, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """Note what a layer asks of its attention, and return zeros. Refuse a layer that has a mask or is not causal."""
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if "survey" not in kwargs or attention_mask is not None or not is_causal:
        raise PiecesLostError
    kwargs["survey"].features.update(features_in(kwargs))
    kwargs["survey"].windows.add(kwargs.get("sliding_window"))
    return value.new_zeros(*query.transpose(1, 2).shape[:3], value.shape[3]), None


SURVEY = AttentionBackend("survey", lambda batch, device: {"survey": Survey()}, _take_survey)
PER_PIECE = AttentionBackend(
    "per_piece",
    lambda batch, device: {"piece_lengths": _PieceLengths(batch.piece_lengths.tolist())},
    _attend_per_piece,
    ("dropout",),
    lambda model, hardware: None if compat.attention_of(model) == "sdpa" else "the model does not take sdpa",
)
BACKENDS = [
    _flash_package(3, is_flash_attn_3_available, ("softcap",)),
    AttentionBackend("varlen", _varlen_inputs, _attend_varlen, (), _needs_ampere),
    _flash_package(2, is_flash_attn_2_available, ("dropout", "softcap")),
    PER_PIECE,
]

for _backend in (SURVEY, *BACKENDS):
    if _backend.kernel:  # For a name that it does not know, transformers builds no mask.
        AttentionInterface.register(_backend.name, _backend.kernel)
