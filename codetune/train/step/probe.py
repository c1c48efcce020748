"""Tries the real model before step 1, and takes the fastest attention and loss that prove right on it."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from codetune.errors import CodetuneError
from codetune.shards.reader import Row
from codetune.train.data.batches import Batch, make_batch
from codetune.train.distributed.hardware import is_too_coarse_in_bf16
from codetune.train.plan import Plan
from codetune.train.step import attention
from codetune.train.step.loss import Forward, chunked_loss, linear_head, own_loss, replaced_forward

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Objective:
    """How a batch becomes the sum of its trained tokens' losses."""

    attention: str
    head: Any  # None where the model's own loss is needed.
    device: torch.device

    def __call__(self, forward: Forward, batch: Batch) -> torch.Tensor:
        inputs, labels = attention.model_inputs(batch, self.attention, self.device)
        loss = (
            own_loss(forward, inputs, labels)
            if self.head is None
            else chunked_loss(forward, self.head, inputs, labels)
        )
        return loss * 0 if batch.is_filler else loss


@torch.no_grad()
def choose_objective(wrapped: Any, model: Any, plan: Plan, device: torch.device) -> Objective:
    """`wrapped` is `model` inside DeepSpeed or DDP. Every rank runs the same calls, as ZeRO-3 requires."""
    wrapped.eval()
    probe = _Probe(wrapped, model, plan, device)
    chosen = Objective(probe.choose_attention(), linear_head(model), device)
    if not probe.same_as_own_loss(chosen):
        log.info(
            "This model changes its logits or adds to its loss, so its own loss is used. That takes more memory."
        )
        return Objective(chosen.attention, None, device)
    return chosen


class _Probe:
    def __init__(self, wrapped: Any, model: Any, plan: Plan, device: torch.device) -> None:
        self._wrapped, self._model, self._plan, self._device = wrapped, model, plan, device
        self._is_exact = plan.hardware.precision == "fp32"
        self._length = min(plan.inputs.seq_length // 2, 6)
        size = plan.inputs.model_tokenizer.size
        self._first, self._other, self._second = np.random.default_rng(0).integers(
            size, size=(3, self._length)
        )

    def choose_attention(self) -> str:
        *fast, own = attention.candidates(self._model, self._plan.hardware.gpu and not self._is_exact)
        # What seeing another piece does to the logits is the yardstick for "no difference".
        joined = [self._second_logits(own, start, apart=False) for start in (self._first, self._other)]
        yardstick = _distance(*joined)
        if not np.isfinite(yardstick):
            raise CodetuneError(
                "The model gives non-finite logits before any training. Check --model and --precision."
            )
        if self._plan.hardware.precision == "bf16" and is_too_coarse_in_bf16(joined[0]):
            raise CodetuneError(
                f"The logits of {self._plan.inputs.model.id} are so large that bf16 would round them to noise. "
                "Pass --precision fp32, or on a GPU fp16."
            )
        alone = self._logits(own, make_batch([Row(self._second, np.array([self._length]), None)], False))[0]
        for name in [*(fast if fast and self._window_is_handed_on() else []), own]:
            try:
                self._model.set_attn_implementation(name)
                packed = [
                    self._second_logits(name, start, apart=True) for start in (self._first, self._other)
                ]
            except (attention.PiecesLostError, ImportError, RuntimeError, TypeError, ValueError) as error:
                if name == own or isinstance(error, torch.OutOfMemoryError):
                    raise
                log.debug("%s does not run on this model: %r", name, error)
                continue
            is_tight = _distance(*packed) <= yardstick * (1e-3 if self._is_exact else 3e-2)
            is_same = _distance(packed[0], alone) <= yardstick * (1e-2 if self._is_exact else 0.3)
            if is_tight and (is_same or name == own):
                return name
        are_alone = all(f.manifest.settings.get("packing") == "none" for f in self._plan.inputs.folders)
        if self._plan.settings.cross_document_attention or are_alone:
            return own
        raise CodetuneError(
            f"In {self._plan.inputs.model.id}, documents that share a row can see each other, and codetune cannot "
            "prevent it. Make the shards with --packing none, or pass --cross-document-attention."
        )

    def _window_is_handed_on(self) -> bool:
        """Some models keep their sliding window only in the dense mask, which the fast ways never build."""
        reach = attention.reach(self._model)
        if not reach or reach >= self._plan.inputs.seq_length:
            return True
        inputs = attention.model_inputs(
            self._batch(self._first, apart=True), attention.PER_PIECE, self._device
        )[0]
        try:
            self._model.set_attn_implementation(attention.PER_PIECE)
            self._wrapped(**inputs)
        except (attention.PiecesLostError, TypeError, ValueError):
            return False
        return reach in inputs["piece_lengths"].windows

    def same_as_own_loss(self, objective: Objective) -> bool:
        if objective.head is None or getattr(self._model.config, "output_router_logits", False):
            return False
        batch = self._batch(self._first, apart=False)
        inputs, labels = attention.model_inputs(batch, objective.attention, self._device)
        # A cap leaves a young model's small logits alone, so see whether large ones come through untouched.
        marker = torch.tensor([[[-12345.678, 12345.678]]], device=self._device)
        try:
            with replaced_forward(objective.head, lambda hidden: marker.clone()):
                if not torch.equal(self._wrapped(**inputs).logits.float(), marker):
                    return False
            ours = objective(self._wrapped, batch)
        except (RuntimeError, IndexError):  # The model does something with the logits that needs their shape.
            return False
        own = own_loss(self._wrapped, inputs, labels)
        return bool(torch.isclose(ours, own, rtol=1e-4 if self._is_exact else 1e-2))

    def _batch(self, start: Any, apart: bool) -> Batch:
        """Two rows, since some back ends keep pieces apart only in a batch of one."""
        lengths = np.array([self._length] * 2)
        return make_batch([Row(np.concatenate([start, self._second]), lengths, None)] * 2, not apart)

    def _second_logits(self, name: str, start: Any, apart: bool) -> torch.Tensor:
        return self._logits(name, self._batch(start, apart)).reshape(2, 2, self._length, -1)[:, 1]

    def _logits(self, name: str, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = self._wrapped(**attention.model_inputs(batch, name, self._device)[0]).logits
        return logits.float()


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one.log_softmax(-1) - other.log_softmax(-1)).abs().mean())
