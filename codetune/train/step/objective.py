"""How a batch becomes the sum of its trained tokens' losses."""

from dataclasses import dataclass

import torch

from codetune.train.data.batches import Batch, make_batch
from codetune.train.step.attention import AttentionBackend
from codetune.train.step.device import of_all_ranks
from codetune.train.step.loss import Forward, FusedLoss, own_loss


@dataclass(frozen=True)
class Objective:
    attention: AttentionBackend
    fused_loss: FusedLoss | None  # None where the model's own loss is needed.
    device: torch.device
    # For compiled layers, the rows and the length that every batch is filled to.
    shape: tuple[int, int] | None = None
    unpack_to: int | None = None  # Where pieces must not share a row: the most tokens in one pass.
    is_compiled: bool = False

    def passes(self, batch: Batch) -> list[Batch]:
        """Return one batch for each forward pass: the batch itself, or several if each piece needs its own row.

        All ranks must make equally many passes, so a rank with fewer adds filler batches, whose loss counts as 0.
        """
        if not self.unpack_to:
            return [batch]
        parts = batch.unpacked(self.unpack_to)
        most = int(of_all_ranks(self.device, len(parts)).max()) if torch.distributed.is_initialized() else 0
        filler = make_batch([], cross_document_attention=False)
        return parts + [filler] * (most - len(parts))

    def __call__(self, forward: Forward, batch: Batch) -> torch.Tensor:
        filled = batch.filled(*self.shape) if self.shape else batch
        inputs, labels = self.attention.inputs(filled, self.device)
        if self.fused_loss:
            loss = self.fused_loss(forward, inputs, labels)
        else:
            loss = own_loss(forward, inputs, labels)
        return loss * 0 if batch.is_filler else loss
