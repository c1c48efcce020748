"""FlashAttention's two operators in plain torch, by its documentation, so that the real `varlen_attn` runs on a CPU."""

import itertools

import torch


def _weights(query, key, causal, scale, left, right):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    back = torch.arange(len(query))[:, None] - torch.arange(len(key))
    right = 0 if causal else right
    hidden = ((back > left) & (left >= 0)) | ((-back > right) & (right >= 0))
    return scores.masked_fill(hidden, -torch.inf).softmax(-1), key


def _pieces(offsets, other_offsets, longest, *tensors):
    """Also checks what the real kernel demands."""
    assert offsets.dtype == torch.int32
    assert torch.equal(offsets, other_offsets)
    assert (offsets[0], offsets[-1]) == (0, len(tensors[0]))
    assert 0 < offsets.diff().min() <= offsets.diff().max() <= longest
    assert all(t.dim() == 3 and t.stride(-1) == 1 and t.dtype == tensors[0].dtype for t in tensors)
    return [[t[start:end].float() for t in tensors] for start, end in itertools.pairwise(offsets.tolist())]


class Flash:
    """`calls` has each forward call's dtype, tokens and window. `fault` makes the kernel wrong in one way."""

    def __init__(self):
        self.calls, self.fault = [], None
        self.library = torch.library.Library("aten", "IMPL")
        self.library.impl("_flash_attention_forward", self.forward, "CPU")
        self.library.impl("_flash_attention_backward", self.backward, "CPU")

    def _options(self, query, causal, scale, window_size_left, window_size_right, **_):
        left = window_size_left + (self.fault == "window" and window_size_left >= 0)
        return causal, scale or query.shape[-1] ** -0.5, left, window_size_right

    @torch.autocast("cpu", enabled=False)
    def forward(
        self, query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, scale=None, **more
    ):
        if self.fault == "crash":
            raise RuntimeError("FlashAttention only supports head dimensions up to 256")
        self.calls.append((query.dtype, len(query), more["window_size_left"]))
        if self.fault == "leak":
            cu_q = cu_k = cu_q[[0, -1]]
            max_q = len(query)
        outputs = []
        for q, k, v in _pieces(cu_q, cu_k, max_q, query, key, value):
            weights, _ = _weights(q, k, *self._options(q, causal, scale, **more))
            outputs.append(
                torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(q.shape[1] // v.shape[1], 1))
            )
        unused = [torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)]
        return (
            torch.cat(outputs).to(query.dtype).contiguous(),
            torch.zeros(query.shape[1], len(query)),
            *unused,
        )

    @torch.autocast("cpu", enabled=False)
    def backward(self, slope, query, key, value, out, lse, cu_q, cu_k, max_q, *rest, scale=None, **more):
        gradients, groups = [], query.shape[1] // key.shape[1]
        for q, k, v, d_out in _pieces(cu_q, cu_k, max_q, query, key, value, slope.contiguous()):
            options = self._options(q, rest[2], scale, **more)
            weights, k = _weights(q, k, *options)
            d_weights = torch.einsum("qhd,khd->hqk", d_out, v.repeat_interleave(groups, 1))
            d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * options[1]
            d_key, d_value = (
                torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (-1, groups)).sum(2)
                for pair in ((d_scores, q), (weights, d_out))
            )
            gradients.append(
                (torch.einsum("hqk,khd->qhd", d_scores, k), d_key * (self.fault != "backward"), d_value)
            )
        return tuple(torch.cat(parts).to(query.dtype).contiguous() for parts in zip(*gradients, strict=True))
