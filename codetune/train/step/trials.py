"""The probe's experiments on the real model. They change no weight, and leave no gradient behind."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface

from codetune.shards.reader import Row, SplitReader
from codetune.train import compat
from codetune.train.data.batches import Batch, make_batch
from codetune.train.plan import TrainPlan
from codetune.train.step.attention import PER_PIECE, AttentionBackend
from codetune.train.step.compile import layers_of
from codetune.train.step.loss import Forward
from codetune.train.step.objective import Objective

_LONGER_THAN_A_TILE = 136  # Tokens.
_COMPARED_VALUES = 1 << 18  # Of each gradient, at most.


class _Outcome(NamedTuple):
    loss: float
    gradients: list[torch.Tensor]
    is_random: bool


class Trials:
    """Every rank makes the same calls, as ZeRO-3 requires."""

    def __init__(self, wrapped: Any, model: Any, plan: TrainPlan, device: torch.device) -> None:
        self.model = model
        self.plan = plan
        self.device = device
        self.own = AttentionBackend(compat.attention_of(model))
        # DDP would wait for a backward pass that reaches every weight. DeepSpeed is needed, to fetch the weights.
        self._runner = wrapped if plan.hardware.uses_deepspeed else model
        self._is_exact = plan.hardware.precision == "fp32"
        self._length = min(plan.inputs.seq_length // 2, 6)
        size = plan.inputs.model_tokenizer.size
        self._first, self._other, self._second = np.random.default_rng(0).integers(
            size, size=(3, self._length)
        )
        # What seeing another piece does to the logits is the yardstick for "no difference".
        self.logits = self._second_logits(self.own, self._first, apart=False)
        self._yardstick = _distance(self.logits, self._second_logits(self.own, self._other, apart=False))
        # Real text, on which half precision is steadier. Its pieces are longer than a kernel's tile.
        length = min(plan.inputs.seq_length // 2, _LONGER_THAN_A_TILE)
        folder = plan.inputs.folders[0]
        tokens = np.resize(SplitReader(folder.path, folder.manifest, "train").row(0, 0).tokens, 2 * length)
        self.batch = make_batch([Row(tokens, np.array([length] * 2), None)], False)
        self._references: dict[bool, _Outcome] = {}

    def using(self, backend: AttentionBackend, training: bool = False) -> Forward:
        self.model.set_attn_implementation(backend.name)
        self._runner.train(training)
        runner: Forward = self._runner
        return runner

    def join_pieces(self) -> None:
        """Make the probe's batch one piece, for a run that does not keep pieces apart."""
        self.batch = replace(self.batch, piece_lengths=self.batch.row_lengths)
        self._references = {}

    # Attention

    def leak(self, backend: AttentionBackend) -> str | None:
        """Return what is wrong if one piece can see another with this back end, or else None."""
        # Both are shares of the yardstick. Half precision rounds more, and two kernels round differently.
        within_a_kernel = 1e-3 if self._is_exact else 3e-2
        between_kernels = 1e-2 if self._is_exact else 0.3

        behind_first = self._second_logits(backend, self._first, apart=True)
        behind_other = self._second_logits(backend, self._other, apart=True)
        ignores_neighbour = _distance(behind_first, behind_other) <= self._yardstick * within_a_kernel
        if not ignores_neighbour:
            return "pieces can see each other"

        lone_piece = make_batch([Row(self._second, np.array([self._length]), None)], False)
        alone = self._logits(self.own, lone_piece)[0]
        is_same = _distance(behind_first, alone) <= self._yardstick * between_kernels
        return None if is_same or backend is self.own else "its logits are not the model's own"

    @torch.no_grad()
    def keeps_to_window(self, backend: AttentionBackend) -> bool:
        """Tell whether a kernel heeds a sliding window. It is tried alone, since a model's window exceeds the probe."""
        assert backend.piece_inputs and PER_PIECE.piece_inputs
        module: Any = torch.nn.Module()
        module.config = self.model.config.get_text_config()
        module.is_causal = True
        states = torch.randn(
            3, 1, 2, len(self.batch.tokens), 64, dtype=self.plan.hardware.dtype, device=self.device
        )
        self.model.set_attn_implementation(backend.name)
        found, expected = (
            AttentionInterface()[kernel.name](module, *states, None, sliding_window=2, **inputs)[0]
            for kernel, inputs in (
                (backend, backend.piece_inputs(self.batch, self.device)),
                (PER_PIECE, PER_PIECE.piece_inputs(self.batch, self.device)),
            )
        )
        return _is_near(found, expected, 0.05)

    def _second_logits(self, backend: AttentionBackend, start: Any, apart: bool) -> torch.Tensor:
        """Return the second piece's logits in two rows, since some back ends keep pieces apart only in one."""
        row = Row(np.concatenate([start, self._second]), np.array([self._length] * 2), None)
        return self._logits(backend, make_batch([row] * 2, not apart)).reshape(2, 2, self._length, -1)[:, 1]

    @torch.no_grad()
    def _logits(self, backend: AttentionBackend, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = self.using(backend)(**backend.inputs(batch, self.device)[0]).logits
        return logits.float()

    # Loss and gradients

    def difference(self, objective: Objective) -> str | None:
        """Return how an objective's loss or gradients differ from the model's own, or else None.

        With dropout no two passes agree. Then the training pass must be finite, and one without dropout must agree.
        """
        found = self._backward(objective, self.batch, training=True)
        expected = self._reference(training=True)
        if expected.is_random:
            if not all(gradient.isfinite().all() for gradient in found.gradients):
                return "its gradients are not finite"
            expected = self._reference(training=False)
            found = self._backward(objective, self.batch, training=False)
        if not self._is_same_loss(found.loss, expected.loss):
            return "its loss is not the model's own"
        # Half precision moves a gradient by a few percent, and a wrong kernel by about its whole size.
        pairs = zip(found.gradients, expected.gradients, strict=True)
        tolerance = 1e-2 if self._is_exact else 0.3
        return (
            None
            if all(_is_near(*pair, tolerance) for pair in pairs)
            else "its gradients are not the model's own"
        )

    @torch.no_grad()
    def difference_in_evaluation(self, objective: Objective) -> str | None:
        with torch.compiler.set_stance("force_eager"):
            expected = float(Objective(self.own, None, self.device)(self.using(self.own), self._one_to_a_row))
        found = float(objective(self.using(objective.attention), self.batch))
        return None if self._is_same_loss(found, expected) else "its validation loss is not the model's own"

    def worst_pass(self, objective: Objective, rows: int) -> None:
        """Run forward and backward on full rows of one piece each, with every token trained."""
        length = self.plan.inputs.seq_length
        batch = make_batch(
            [Row(np.resize(self.batch.tokens, length), np.array([length]), None)] * rows, False
        )
        self._backward(objective, batch, training=True)

    @property
    def _one_to_a_row(self) -> Batch:
        return replace(self.batch, row_lengths=self.batch.piece_lengths)

    def _is_same_loss(self, found: float, expected: float) -> bool:
        return bool(np.isclose(found, expected, rtol=1e-4 if self._is_exact else 1e-2, atol=1e-3))

    def _reference(self, training: bool) -> _Outcome:
        if training not in self._references:
            with torch.compiler.set_stance("force_eager"):
                reference = Objective(self.own, None, self.device)
                self._references[training] = self._backward(reference, self._one_to_a_row, training)
        return self._references[training]

    def _backward(self, objective: Objective, batch: Batch, training: bool) -> _Outcome:
        """Return the loss, with the gradients of a middle layer and the head.

        A first layer's are noisy in half precision.
        """
        layers = layers_of(self.model)
        runner = self.using(objective.attention, training)
        if objective.shape and self.plan.checkpointing:
            for layer in layers:  # It recomputes only in training, and a filled batch may not fit otherwise.
                layer.training = True
        parts = [layers[len(layers) // 2] if layers else self.model, self.model.get_output_embeddings()]
        weights = [
            weight
            for weight in dict.fromkeys(weight for part in parts for weight in part.parameters())
            if weight.requires_grad and len(compat.full_shape(weight)) > 1
        ]
        # Asking for the first trained weights too takes the pass through every layer.
        first = [weight for weight in self.model.parameters() if weight.requires_grad][:1]
        outputs: list[Any] = []

        def keep(model: Any, arguments: Any, output: Any) -> tuple[()]:
            """Take the output away from DeepSpeed, which would take the backward pass for a step of the run."""
            outputs.append(output)
            return ()

        def forward(**inputs: Any) -> Any:
            with self.model.register_forward_hook(keep):
                runner(**inputs)
            return outputs.pop()

        before = _random_state(self.device)
        loss = objective(forward, batch)
        gradients = torch.autograd.grad(loss, weights + first, allow_unused=True)[: len(weights)]
        samples = [
            loss.new_zeros(1)
            if gradient is None
            else gradient.flatten()[:: gradient.numel() // _COMPARED_VALUES | 1].clone()
            for gradient in gradients
        ]
        return _Outcome(float(loss.detach()), samples, not torch.equal(before, _random_state(self.device)))


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _is_near(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one.log_softmax(-1) - other.log_softmax(-1)).abs().mean())
