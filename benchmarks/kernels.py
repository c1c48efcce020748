"""Kernels that could take the place of ours, on one GPU: python -m benchmarks.kernels

The shapes are Qwen2.5-Coder-1.5B's, with 16,384 tokens in a batch. Each time is of a forward and a backward pass. It
needs liger-kernel and torchao.
"""

import copy

import numpy as np
import torch
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torchao.float8 import convert_to_float8_training
from transformers import Qwen2Config
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP
from triton.testing import do_bench

from codetune.arrays import offsets
from codetune.train.step.attention import _attend_varlen
from codetune.train.step.loss import FusedLoss, LogitTransform, _LinearCrossEntropy

TOKENS = 16_384
HIDDEN = 1536
VOCABULARY = 151_936
PIECES = np.array([4096, 4096, 2500, 1596, 2000, 1200, 896])


def random(*shape, dtype=torch.bfloat16):
    return (torch.randn(*shape, device="cuda", dtype=dtype) / 8).requires_grad_()


def losses():
    hidden = random(TOKENS, HIDDEN)
    weight = random(VOCABULARY, HIDDEN, dtype=torch.float32)
    targets = torch.randint(VOCABULARY, (TOKENS,), device="cuda")

    def ours(compiled_for):
        fused = FusedLoss(None, None, LogitTransform(), 0.0, compiled_for)
        return _LinearCrossEntropy.apply(hidden, weight, None, None, None, targets, True, fused)

    liger = LigerFusedLinearCrossEntropyLoss(reduction="sum")
    return {
        "Loss, ours": lambda: ours(None),
        "Loss, ours compiled": lambda: ours(TOKENS),
        "Loss, Liger's": lambda: liger(weight, hidden, targets),
    }


def attentions():
    states = [random(1, heads, TOKENS, 128) for heads in (12, 2, 2)]
    starts = torch.tensor(offsets(PIECES), dtype=torch.int32, device="cuda")
    piece_of = torch.tensor(np.repeat(np.arange(len(PIECES)), PIECES), device="cuda")

    def is_seen(batch, head, query, key):
        return (query >= key) & (piece_of[query] == piece_of[key])

    def capped(score, *_):
        return 50 * torch.tanh(score / 50)

    mask = create_block_mask(is_seen, None, None, TOKENS, TOKENS)
    flex = torch.compile(flex_attention)
    return {
        "Attention, ours": lambda: _attend_varlen(
            None, *states, None, cu_seq_lens_q=starts, max_length_q=4096
        )[0],
        "FlexAttention": lambda: flex(*states, block_mask=mask, enable_gqa=True),
        "FlexAttention with a soft cap": lambda: flex(*states, capped, mask, enable_gqa=True),
    }


def feed_forwards():
    hidden = random(TOKENS, HIDDEN)
    layer = Qwen2MLP(Qwen2Config(hidden_size=HIDDEN, intermediate_size=8960)).cuda()
    in_float8 = torch.compile(convert_to_float8_training(copy.deepcopy(layer)))
    in_bf16 = torch.compile(layer)
    return {"MLP, bf16": lambda: in_bf16(hidden), "MLP, torchao's float8": lambda: in_float8(hidden)}


def both_passes(forward):
    with torch.autocast("cuda", torch.bfloat16):
        output = forward()
    output.backward(torch.ones_like(output))


if __name__ == "__main__":
    for name, forward in (losses() | attentions() | feed_forwards()).items():
        milliseconds = do_bench(lambda forward=forward: both_passes(forward), return_mode="median")
        print(f"| {name} | {milliseconds:.1f} ms |", flush=True)
