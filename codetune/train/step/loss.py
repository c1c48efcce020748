"""The summed cross-entropy of a batch, without ever holding all of its logits.

The model's head is made to return the loss instead of logits. It works through the trained positions in
chunks and takes each chunk's gradient at once. All of that happens inside the head's own call, which is the
only time that ZeRO-3 has its weights whole.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from codetune.arrays import Array
from codetune.train.compat import replaced_forward
from codetune.train.data.batches import IGNORED
from codetune.train.model.memory import HEAD_ALIGNMENT, LOGITS_AT_ONCE, tokens_in_a_chunk
from codetune.train.step.device import to_device

Forward = Callable[..., Any]


_SAFE_IN_FP16 = 2.0**14
_MORE_LOGITS_IF_COMPILED = 2.5  # No copy of them in fp32 is stored then.


def linear_head(model: Any) -> Any:
    """Return the layer that makes the logits, or None if it is more than a matrix and a bias."""
    head = model.get_output_embeddings()
    head = getattr(head, "token_adapter", head)  # peft's stand-in, when LoRA trains new tokens' rows.
    return head if type(getattr(head, "base_layer", head)) is torch.nn.Linear else None


def own_loss(forward: Forward, inputs: dict[str, Any], labels: Array) -> torch.Tensor:
    """Return the model's own summed loss, which needs all the logits at once."""
    trained = int(np.count_nonzero(labels != IGNORED))
    ids = inputs["input_ids"]
    # The model returns a mean, which is NaN without trained tokens. Then the ids stand in, and the result is 0.
    loss: torch.Tensor = forward(**inputs, labels=to_device(labels, ids.device) if trained else ids).loss
    return loss.float() * trained


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: it scales it, then caps it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float | None]:
        """Return the transformed logits, and their derivative unless that is 1."""
        if self.cap:
            squashed = torch.tanh(logits.float() * (self.scale / self.cap))
            return squashed * self.cap, (1 - squashed.square()) * self.scale
        return (logits, None) if self.scale == 1 else (logits.float() * self.scale, self.scale)


@dataclass(frozen=True)
class FusedLoss:
    model: Any  # Inside DeepSpeed or DDP, and around peft.
    head: Any
    transform: LogitTransform
    router_weight: float  # Of a mixture of experts' balancing loss.
    compiled_for: int | None = None  # The most tokens in a batch. Then every chunk has one shape.

    def __call__(self, forward: Forward, inputs: dict[str, Any], labels: Array) -> torch.Tensor:
        """Return the batch's summed loss. For this one pass, the head computes it in the place of the logits.

        A model may scale or cap what its head returns. So one hook sets the loss aside, and another puts it back.
        """
        # Each position predicts the next label. A row's first label is ignored, so no row predicts the next row.
        following = np.roll(labels.ravel(), -1)
        positions = np.flatnonzero(following != IGNORED)
        device = inputs["input_ids"].device
        targets = to_device(following[positions], device)
        trained = to_device(positions, device)
        losses: list[torch.Tensor] = []

        def loss_of(hidden: torch.Tensor) -> Any:
            weight, bias, rows, ids = _weights_of(self.head)
            hidden = hidden.flatten(0, -2).index_select(0, trained)
            training = torch.is_grad_enabled()
            arguments = (hidden, weight, bias, rows, ids, targets, training, self)
            return _LinearCrossEntropy.apply(*arguments)  # type: ignore[no-untyped-call]

        def set_aside(head: Any, arguments: Any, loss: torch.Tensor) -> torch.Tensor:
            losses.append(loss)
            return loss.detach().clone()  # For the model to scale and cap.

        def put_back(model: Any, arguments: Any, output: Any) -> None:
            """Return the loss as the model's output, from which DeepSpeed learns that the backward pass has begun."""
            router = output.aux_loss * (self.router_weight * len(positions)) if self.router_weight else None
            output.logits = losses.pop() if router is None else losses.pop() + router

        with (
            replaced_forward(self.head, loss_of),
            self.head.register_forward_hook(set_aside),
            self.model.register_forward_hook(put_back, prepend=True),
        ):
            total: torch.Tensor = forward(**inputs).logits
        return total


def _weights_of(head: Any) -> tuple[Any, Any, Any, Any]:
    """Return a head's weight and bias. If LoRA trains only some rows, also return those and their ids, or else None."""
    if not hasattr(head, "weight_ids_and_rows"):
        return head.weight, head.bias, None, None
    weight, ids, rows = head.weight_ids_and_rows()
    return weight, head.base_layer.bias, rows, ids


def _cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, size: int, transform: LogitTransform, training: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return a chunk's loss and its gradient by the logits, computed in place. Columns from `size` on are padding."""
    scores, derivative = transform(logits[:, :size])
    scores = torch.log_softmax(scores, dim=-1, dtype=torch.float32)
    loss = -scores.gather(1, targets[:, None]).sum()
    if not training:
        return loss, None
    # The gradient is the softmax, less 1 at each target.
    scores.exp_().scatter_add_(1, targets[:, None], scores.new_full((len(targets), 1), -1))
    logits[:, :size] = scores if derivative is None else scores.mul_(derivative)
    return loss, logits


def _fusible_cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, size: int, transform: LogitTransform, training: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Do as `_cross_entropy` without indexing, so that it fuses and no fp32 copy of the logits is stored."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    scores, derivative = transform(logits)
    scores = scores.float().masked_fill(columns >= size, -torch.inf)
    is_target = columns == targets[:, None]
    total = scores.logsumexp(dim=1, keepdim=True)
    losses = total[:, 0] - torch.where(is_target, scores, 0).sum(dim=1)
    loss = torch.where(targets == IGNORED, 0, losses).sum()
    if not training:
        return loss, None
    slope = (scores - total).exp() - is_target.float()
    return loss, (slope if derivative is None else slope * derivative).to(logits.dtype)


@functools.cache
def _compiled_cross_entropy() -> Any:
    return torch.compile(_fusible_cross_entropy, dynamic=False)  # Late, since it imports the compiler.


class _LinearCrossEntropy(torch.autograd.Function):
    """The head and its loss in one. `forward` computes the gradients too, and `backward` only scales them.

    Each `for_x` is the loss's gradient by x, and `slope` is that by a chunk's logits. If LoRA trains only some `rows`
    of the weight, `ids` are their tokens.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        rows: torch.Tensor | None,
        ids: torch.Tensor,
        targets: torch.Tensor,
        training: bool,
        fused: FusedLoss,
    ) -> torch.Tensor:
        """Return the summed loss, and leave the gradients in `context`. `hidden` has a row for each target."""
        device = hidden.device.type
        vocabulary = len(weight)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        gradients = context.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32)
            if training and needed and tensor is not None
            else None
            for tensor, needed in zip((hidden, weight, bias, rows), context.needs_input_grad, strict=False)
        ]
        for_hidden, for_weight, for_bias, for_rows = gradients
        is_aligned = fused.compiled_for or device == "cuda"
        width = math.ceil(vocabulary / HEAD_ALIGNMENT) * HEAD_ALIGNMENT if is_aligned else vocabulary
        hidden = hidden.to(dtype)
        weight = _padded(weight, width, dtype)
        bias = None if bias is None else _padded(bias, width, dtype)
        kernel = _compiled_cross_entropy() if fused.compiled_for else _cross_entropy
        loss = hidden.new_zeros((), dtype=torch.float32)
        step = _chunk_rows(device, width, fused.compiled_for)
        for start in range(0, len(targets), step):
            chunk = slice(start, start + step)
            count = min(step, len(targets) - start)
            # The compiled kernel takes one shape, so a short last chunk is filled with ignored rows.
            height = step if fused.compiled_for else count
            logits = _chunk_logits(hidden[chunk], weight, bias, height)
            chunk_targets = functional.pad(targets[chunk], (0, height - count), value=IGNORED)
            chunk_loss, slope = kernel(logits, chunk_targets, vocabulary, fused.transform, training)
            loss += chunk_loss
            del logits  # Otherwise the logits of two chunks would exist at once.
            if slope is None:
                continue
            slope = slope[:count]
            if for_hidden is not None:
                for_hidden[chunk] = slope @ weight
            if for_weight is not None:
                _add_product(for_weight, slope, hidden[chunk])
            if for_rows is not None:
                _add_product(for_rows, slope.index_select(1, ids), hidden[chunk])
            if for_bias is not None:
                for_bias += slope.sum(dim=0, dtype=torch.float32)[:vocabulary]
            del slope
        return loss

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = context.gradients
        context.gradients = None
        scaled = [None if gradient is None else gradient.mul_(scale) for gradient in gradients]
        return (*scaled, None, None, None, None)  # `ids`, `targets`, `training` and `fused` have none.


def _chunk_logits(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, height: int
) -> torch.Tensor:
    """Apply the head to `hidden`, and fill the result up to `height` rows as if from states of zeros."""
    logits = hidden.new_empty(height, len(weight))
    logits[len(hidden) :].zero_()
    torch.mm(hidden, weight.T, out=logits[: len(hidden)])
    if bias is not None:
        logits += bias
    return logits


def _add_product(total: torch.Tensor, slope: torch.Tensor, hidden: torch.Tensor) -> None:
    """Add `slope.T @ hidden`, a chunk's gradient of the head's weights, to `total`, without the rows of padding.

    In fp16 the product could overflow, so `hidden` is divided by a power of two, and the result multiplied by it.
    """
    if hidden.dtype != torch.float16:
        total += (slope.T @ hidden)[: len(total)]
        return
    largest_sum = hidden.abs().sum(dim=0, dtype=torch.float32).max()
    divisor = (largest_sum / _SAFE_IN_FP16).log2().ceil().clamp(min=0).exp2()
    total.addcmul_((slope.T @ (hidden / divisor))[: len(total)], divisor)


def _chunk_rows(device: str, width: int, compiled_for: int | None) -> int:
    """Return how many tokens' logits are computed at once. Compiled, they take less memory, and chunks are equal."""
    at_once = LOGITS_AT_ONCE.get(device, LOGITS_AT_ONCE["cpu"])
    if not compiled_for:
        return tokens_in_a_chunk(at_once, width)
    most = tokens_in_a_chunk(int(at_once * _MORE_LOGITS_IF_COMPILED), width)
    chunks = math.ceil(compiled_for / most)
    return math.ceil(compiled_for / chunks)


def _padded(tensor: torch.Tensor, length: int, dtype: torch.dtype) -> torch.Tensor:
    """Return the tensor in `dtype`, with rows of zeros added up to `length`."""
    if len(tensor) == length:
        return tensor.to(dtype)
    padded = tensor.new_empty(length, *tensor.shape[1:], dtype=dtype)
    padded[: len(tensor)] = tensor
    padded[len(tensor) :].zero_()
    return padded
