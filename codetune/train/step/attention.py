"""The ways to keep packed pieces apart, best first, and the model inputs that each of them needs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from codetune.shards.rows import ends
from codetune.train.data.batches import IGNORED, Batch

PER_PIECE = "per_piece"


@dataclass(frozen=True)
class PieceLengths:
    """Opaque to torch.compile, which would otherwise compile again for each batch's lengths."""

    values: list[int]
    windows: set[int | None] = field(default_factory=set)  # That the layers asked for.


class PiecesLostError(Exception):
    """The model does not hand our arguments on to its attention."""


def candidates(model: PreTrainedModel, half_precision_gpu: bool) -> list[str]:
    """The model's own comes last: it builds a dense mask from the restarting positions."""
    own = str(model.config._attn_implementation)
    # Models that take flash attention are those whose masks say no more than "causal" and "sliding window".
    if not (model._supports_flash_attn and model._supports_attention_backend):
        return [own]
    flash = {"flash_attention_3": is_flash_attn_3_available, "flash_attention_2": is_flash_attn_2_available}
    names = [name for name, is_installed in flash.items() if half_precision_gpu and is_installed()]
    return [*names, *([PER_PIECE] if own == "sdpa" else []), own]


def reach(model: PreTrainedModel) -> int | None:
    """How far back some layers look, if the config limits that."""
    config = model.config.get_text_config()
    if set(getattr(config, "layer_types", None) or [""]) == {"full_attention"}:
        return None
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)


def is_flat(attention: str) -> bool:
    return attention == PER_PIECE or attention.startswith("flash_attention")


def model_inputs(batch: Batch, attention: str, device: torch.device) -> tuple[dict[str, Any], torch.Tensor]:
    """The arguments for the model, and the labels in the same shape."""
    arrays = [batch.tokens, batch.positions, batch.labels]
    if is_flat(attention):
        stacked = np.stack(arrays)[:, None]
    else:
        # Rows side by side, so that the mask stays small. Padding is one more piece, and is never a target.
        beyond = np.arange(batch.row_lengths.max()) - batch.row_lengths[:, None]
        stacked = np.stack([np.zeros_like(beyond), beyond, np.full_like(beyond, IGNORED)])
        stacked[:, beyond < 0] = arrays
    tokens, positions, labels = torch.from_numpy(stacked).to(device)
    inputs: dict[str, Any] = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    if attention == PER_PIECE:
        inputs["piece_lengths"] = PieceLengths(batch.piece_lengths.tolist())
    elif is_flat(attention):
        offsets, longest = (
            torch.from_numpy(ends(batch.piece_lengths)).to(device, torch.int32),
            int(batch.piece_lengths.max()),
        )
        inputs |= {
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": longest,
            "max_length_k": longest,
        }
    return inputs, labels


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_per_piece(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    piece_lengths: PieceLengths | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' own sdpa, once for each piece. An unknown name such as ours makes it build no mask."""
    if piece_lengths is None or attention_mask is not None:
        raise PiecesLostError
    window, outputs = kwargs.get("sliding_window"), []
    piece_lengths.windows.add(window)
    for piece in zip(
        *(states.split(piece_lengths.values, dim=2) for states in (query, key, value)), strict=True
    ):
        length, mask = piece[0].shape[2], None
        if window and length > window:
            mask = (
                torch.ones(1, 1, length, length, dtype=torch.bool, device=query.device)
                .tril()
                .triu(1 - window)
            )
        outputs.append(sdpa_attention_forward(module, piece[0], piece[1], piece[2], mask, **kwargs)[0])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


AttentionInterface.register(PER_PIECE, _attend_per_piece)
