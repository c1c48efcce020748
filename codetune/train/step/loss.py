"""The summed cross-entropy of a batch, without ever holding all of its logits.

The model's head is made to return the loss instead of logits. It works through the trained positions in
chunks and takes each chunk's gradient at once. All of that happens inside the head's own call, which is the
only time that ZeRO-3 has its weights whole.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from codetune.train.data.batches import IGNORED

Forward = Callable[..., Any]

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 27}


def linear_head(model: Any) -> Any:
    """The layer that makes the logits, or None if it is more than a matrix and a bias."""
    head = model.get_output_embeddings()
    head = getattr(head, "token_adapter", head)  # peft's stand-in, when LoRA trains new tokens' rows.
    return head if type(getattr(head, "base_layer", head)) is torch.nn.Linear else None


@contextmanager
def replaced_forward(module: torch.nn.Module, forward: Forward) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def own_loss(forward: Forward, inputs: dict[str, Any], labels: torch.Tensor) -> torch.Tensor:
    """For models that scale or cap their logits, or add a term of their own."""
    trained = (labels != IGNORED).sum()
    loss: torch.Tensor = forward(**inputs, labels=labels if trained else inputs["input_ids"]).loss
    return loss.float() * trained


def chunked_loss(forward: Forward, head: Any, inputs: dict[str, Any], labels: torch.Tensor) -> torch.Tensor:
    targets = labels.flatten().roll(-1)  # Each row opens with an ignored label, so none crosses a row's end.
    trained = torch.nonzero(targets != IGNORED).squeeze(1)

    def loss_of(hidden: torch.Tensor) -> torch.Tensor:
        if hasattr(head, "get_merged_weights"):
            weight, bias = head.get_merged_weights(head.active_adapters), head.base_layer.bias
        else:
            weight, bias = head.weight, head.bias
        hidden = hidden.flatten(0, -2)[trained]
        loss: torch.Tensor = _LinearCrossEntropy.apply(  # type: ignore[no-untyped-call]
            hidden, weight, bias, targets[trained], torch.is_grad_enabled()
        )
        return loss

    with replaced_forward(head, loss_of):
        total: torch.Tensor = forward(**inputs).logits
    return total


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        training: bool,
    ) -> torch.Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        gradients = context.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32)
            if training and needed and tensor is not None
            else None
            for tensor, needed in zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        ]
        for_hidden, for_weight, for_bias = gradients
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        step = max(LOGITS_AT_ONCE.get(device, 1 << 24) // len(weight), 256)
        for start in range(0, len(targets), step):
            chunk = slice(start, start + step)
            correct = torch.arange(len(targets[chunk]), device=hidden.device), targets[chunk]
            logits = torch.nn.functional.linear(hidden[chunk], weight, bias)
            scores = torch.log_softmax(logits, dim=-1, dtype=torch.float32)
            loss -= scores[correct].sum()
            if not training:
                continue
            scores.exp_()[correct] -= 1  # Now the gradient of the loss by the logits.
            slope = logits.copy_(scores)
            if for_hidden is not None:
                for_hidden[chunk] = slope @ weight
            if for_weight is not None:
                for_weight += slope.T @ hidden[chunk]
            if for_bias is not None:
                for_bias += scores.sum(dim=0)
        return loss

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None
