"""The CPU's blockwise attention, against torch's own in fp64."""

import pytest
import torch

from codetune.train.step.blockwise import BLOCK, attend_blockwise


def by_torch(query, key, value, scale):
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)


def output_and_gradients(attend, states, scale):
    states = [part.clone().requires_grad_() for part in states]
    output = attend(*states, scale)
    slope = torch.linspace(-1, 1, output.numel()).view(output.shape)
    (output * slope.sin()).sum().backward()
    return [tensor.detach().double() for tensor in (output, *(part.grad for part in states))]


@pytest.mark.parametrize(("autocasts", "tolerance"), [(False, 1e-5), (True, 2e-2)])
@pytest.mark.parametrize(
    ("tokens", "key_heads", "value_width", "scale"),
    [(BLOCK + 1, 6, 16, None), (2 * BLOCK, 2, 16, 0.3), (3 * BLOCK - 5, 1, 8, None)],
)
def test_outputs_and_gradients_are_torchs(tokens, key_heads, value_width, scale, autocasts, tolerance):
    torch.manual_seed(0)
    shapes = [(6, 16), (key_heads, 16), (key_heads, value_width)]
    states = [torch.randn(1, tokens, *shape).transpose(1, 2) for shape in shapes]
    expected = output_and_gradients(by_torch, [part.double() for part in states], scale)
    attend = torch.autocast("cpu", torch.bfloat16, enabled=autocasts)(attend_blockwise)
    for found, right in zip(output_and_gradients(attend, states, scale), expected, strict=True):
        assert found.shape == right.shape
        assert (found - right).norm() < tolerance * right.norm()


@pytest.mark.parametrize("bias", [0, 2, 5, 16])
def test_large_scores_lose_no_more_in_bf16_than_in_torchs_kernel(bias):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 2 * BLOCK, 16) for _ in range(3))
    states = [(query + bias).bfloat16(), (key / (1 + bias) + bias).bfloat16(), value.bfloat16()]
    exact = output_and_gradients(by_torch, [part.double() for part in states], None)
    ours = output_and_gradients(attend_blockwise, states, None)
    theirs = output_and_gradients(by_torch, states, None)
    for found, of_torch, right in zip(ours, theirs, exact, strict=True):
        assert (found - right).norm() < 3 * (of_torch - right).norm()
