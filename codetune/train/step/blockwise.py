"""Causal attention for a CPU, as a few large matrix products. torch's own kernel there makes many small ones.

The queries are taken a block at a time, against the keys up to the block's end. As in flash attention, the weights are
computed again in the backward pass, so memory grows only with the length.
"""

from typing import Any

import torch

BLOCK = 128  # Tokens. A smaller block wastes less above the diagonal, and a larger one multiplies faster.


def attend_blockwise(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Take states of the shape (1, heads, tokens, width), and return (1, tokens, heads, width)."""
    if scale is None:
        scale = query.shape[3] ** -0.5
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else value.dtype
    # The query heads that share a key head stand beside each other, so that one product serves them all.
    grouped = (query[0] * scale).to(dtype).unflatten(0, (key.shape[1], -1)).transpose(1, 2)
    states = (grouped, key[0].to(dtype), value[0].to(dtype))
    contiguous = [part.contiguous() for part in states]
    output: torch.Tensor = _BlockwiseAttention.apply(*contiguous)  # type: ignore[no-untyped-call]
    return output.transpose(0, 1).flatten(1, 2)[None]


class _BlockwiseAttention(torch.autograd.Function):
    """Queries and outputs are (key heads, tokens, group, width). Keys and values lack the group."""

    @staticmethod
    def forward(context: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        output = value.new_empty(*query.shape[:3], value.shape[2])
        # In half precision, scores are computed twice: first to find each row's peak, then with the peak subtracted,
        # so that they round less. In fp32 the peaks stay 0.
        peaks = query.new_zeros(*query.shape[:3], 1)
        for block in _blocks(query):
            if query.dtype != torch.float32:
                rough_scores = _scores(query, key, peaks, block)
                _rows(peaks, block).copy_(rough_scores.amax(dim=-1, keepdim=True))
            weights = _scores(query, key, peaks, block).softmax(dim=-1)
            _rows(output, block).copy_(weights @ value[:, : block.stop])
        context.save_for_backward(query, key, value, peaks)
        return output

    @staticmethod
    def backward(context: Any, for_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each `for_x` is the gradient of the loss by x."""
        query, key, value, peaks = context.saved_tensors
        for_output = for_output.contiguous()
        for_query = torch.empty_like(query)
        for_key = torch.zeros_like(key, dtype=torch.float32)
        for_value = torch.zeros_like(value, dtype=torch.float32)
        for block in _blocks(query):
            seen = slice(block.stop)
            weights = _scores(query, key, peaks, block).softmax(dim=-1)
            for_weights = _rows(for_output, block) @ value[:, seen].mT
            for_scores = torch.ops.aten._softmax_backward_data(for_weights, weights, -1, weights.dtype)
            _rows(for_query, block).copy_(for_scores @ key[:, seen])
            for_key[:, seen] += for_scores.mT @ _rows(query, block)
            for_value[:, seen] += weights.mT @ _rows(for_output, block)
        return for_query, for_key.to(key.dtype), for_value.to(value.dtype)


def _blocks(query: torch.Tensor) -> list[slice]:
    tokens = query.shape[1]
    return [slice(start, min(start + BLOCK, tokens)) for start in range(0, tokens, BLOCK)]


def _rows(states: torch.Tensor, block: slice) -> torch.Tensor:
    """Return a view of a block with one row for each token and head of the group."""
    return states[:, block].flatten(1, 2)


def _scores(query: torch.Tensor, key: torch.Tensor, peaks: torch.Tensor, block: slice) -> torch.Tensor:
    """Return each row's score for each token up to the block's end, less the row's peak.

    The product takes the peak off before it rounds. Large scores, as Qwen2.5 has, would be too coarse in bf16.
    """
    scores = torch.baddbmm(_rows(peaks, block), _rows(query, block), key[:, : block.stop].mT, beta=-1)
    size = block.stop - block.start
    future = scores.new_full((size, size), -torch.inf).triu(1)
    scores[:, :, block] += future.repeat_interleave(query.shape[2], dim=0)
    return scores
