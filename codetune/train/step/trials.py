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

_SHORT_PIECE = 6  # Tokens.
_LONGER_THAN_A_TILE = 136  # Tokens.
_COMPARED_VALUES = 1 << 18  # Of each gradient, at most.


class _Outcome(NamedTuple):
    loss: float
    gradients: list[torch.Tensor]
    is_random: bool  # Whether the pass drew random numbers, as dropout does.


class Trials:
    """Compares faster ways with the model's own. Every rank makes the same calls, as ZeRO-3 requires.

    To find leaks, a row holds two short random pieces: `_first` or `_other`, and then `_second`. If pieces are kept
    apart, the logits of `_second` do not depend on which came before it. Losses are compared on `batch`.
    """

    def __init__(self, wrapped: Any, model: Any, plan: TrainPlan, device: torch.device) -> None:
        """Prepare the inputs, and run the model to get the yardstick. `wrapped` is `model` inside DeepSpeed or DDP."""
        self.model = model
        self.plan = plan
        self.device = device
        self.own = AttentionBackend(compat.attention_of(model))
        # DDP would wait for a backward pass that reaches every weight. DeepSpeed is needed, to fetch the weights.
        self._runner = wrapped if plan.hardware.uses_deepspeed else model
        self._is_exact = plan.hardware.precision == "fp32"
        self._length = min(plan.inputs.seq_length // 2, _SHORT_PIECE)
        vocabulary = plan.inputs.model_tokenizer.size
        random_pieces = np.random.default_rng(0).integers(vocabulary, size=(3, self._length))
        self._first, self._other, self._second = random_pieces
        # The yardstick is how far a real leak moves the logits. A far smaller difference counts as none.
        self.logits = self._second_logits(self.own, self._first, apart=False)
        self._yardstick = _distance(self.logits, self._second_logits(self.own, self._other, apart=False))
        # `batch` has real text, on which half precision is steadier, in pieces longer than a kernel's tile.
        length = min(plan.inputs.seq_length // 2, _LONGER_THAN_A_TILE)
        folder = plan.inputs.folders[0]
        first_row = SplitReader(folder.path, folder.manifest, "train").row(shard=0, number=0)
        self.batch = _batch_of(np.resize(first_row.tokens, 2 * length), pieces=2)
        self._references: dict[bool, _Outcome] = {}

    def using(self, backend: AttentionBackend, training: bool = False) -> Forward:
        """Switch the model to a back end and a mode, and return what runs it."""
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

        alone = self._logits(self.own, _batch_of(self._second, pieces=1))[0]
        is_same = _distance(behind_first, alone) <= self._yardstick * between_kernels
        return None if is_same or backend is self.own else "its logits are not the model's own"

    @torch.no_grad()
    def keeps_to_window(self, backend: AttentionBackend) -> bool:
        """Tell whether a kernel heeds a sliding window. It is called directly, as real windows exceed our batch."""
        assert backend.piece_inputs and PER_PIECE.piece_inputs
        module: Any = torch.nn.Module()
        module.config = self.model.config.get_text_config()
        module.is_causal = True
        shape = (1, 2, len(self.batch.tokens), 64)  # Rows, heads, tokens and width.
        query, key, value = torch.randn(3, *shape, dtype=self.plan.hardware.dtype, device=self.device)
        self.model.set_attn_implementation(backend.name)
        inputs = backend.piece_inputs(self.batch, self.device)
        reference_inputs = PER_PIECE.piece_inputs(self.batch, self.device)

        def attend(name: str, pieces: dict[str, Any]) -> Any:
            return AttentionInterface()[name](module, query, key, value, None, sliding_window=2, **pieces)[0]

        found = attend(backend.name, inputs)
        expected = attend(PER_PIECE.name, reference_inputs)
        return _is_near(found, expected, tolerance=0.05)

    def _second_logits(self, backend: AttentionBackend, start: Any, apart: bool) -> torch.Tensor:
        """Return the logits of `_second` behind the tokens of `start`, which it may see unless `apart` is set."""
        # The row comes twice, since some back ends are right only for a batch of one row.
        batch = _batch_of(np.concatenate([start, self._second]), pieces=2, rows=2, apart=apart)
        by_row_and_piece = self._logits(backend, batch).reshape(2, 2, self._length, -1)
        return by_row_and_piece[:, 1]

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
        are_near = all(_is_near(*pair, tolerance) for pair in pairs)
        return None if are_near else "its gradients are not the model's own"

    @torch.no_grad()
    def difference_in_evaluation(self, objective: Objective) -> str | None:
        """Return an objection if the objective's loss without gradients is not the model's own, or else None."""
        with torch.compiler.set_stance("force_eager"):
            reference = Objective(self.own, None, self.device)
            expected = float(reference(self.using(self.own), self._one_to_a_row))
        found = float(objective(self.using(objective.attention), self.batch))
        return None if self._is_same_loss(found, expected) else "its validation loss is not the model's own"

    def worst_pass(self, objective: Objective, rows: int) -> None:
        """Run forward and backward on full rows of one piece each, with every token trained."""
        tokens = np.resize(self.batch.tokens, self.plan.inputs.seq_length)
        self._backward(objective, _batch_of(tokens, pieces=1, rows=rows), training=True)

    @property
    def _one_to_a_row(self) -> Batch:
        return replace(self.batch, row_lengths=self.batch.piece_lengths)

    def _is_same_loss(self, found: float, expected: float) -> bool:
        return bool(np.isclose(found, expected, rtol=1e-4 if self._is_exact else 1e-2, atol=1e-3))

    def _reference(self, training: bool) -> _Outcome:
        """Return the outcome with the model's own attention and loss, uncompiled. It is computed once for each mode."""
        if training not in self._references:
            with torch.compiler.set_stance("force_eager"):
                reference = Objective(self.own, None, self.device)
                self._references[training] = self._backward(reference, self._one_to_a_row, training)
        return self._references[training]

    def _backward(self, objective: Objective, batch: Batch, training: bool) -> _Outcome:
        """Run forward and backward, and return the loss with samples of some matrices' gradients."""
        layers = layers_of(self.model)
        runner = self.using(objective.attention, training)
        # A batch padded to full size may fit only with checkpointing, which layers do only in training mode.
        if objective.shape and self.plan.checkpointing:
            for layer in layers:
                layer.training = True
        weights = self._compared_weights(layers)
        # The first trained weight's gradient is asked for only so that the backward pass goes through every layer.
        first = [weight for weight in self.model.parameters() if weight.requires_grad][:1]
        outputs: list[Any] = []

        def keep(model: Any, arguments: Any, output: Any) -> tuple[()]:
            """Hide the output from DeepSpeed, which would mistake a backward pass from it for a step of the run."""
            outputs.append(output)
            return ()

        def forward(**inputs: Any) -> Any:
            with self.model.register_forward_hook(keep):
                runner(**inputs)
            return outputs.pop()

        before = _random_state(self.device)
        loss = objective(forward, batch)
        gradients = torch.autograd.grad(loss, weights + first, allow_unused=True)[: len(weights)]
        samples = [loss.new_zeros(1) if gradient is None else _sample_of(gradient) for gradient in gradients]
        is_random = not torch.equal(before, _random_state(self.device))
        return _Outcome(float(loss.detach()), samples, is_random)

    def _compared_weights(self, layers: list[torch.nn.Module]) -> list[Any]:
        """Return the trained matrices of a middle layer and the head. A first layer is noisy in half precision."""
        middle = layers[len(layers) // 2] if layers else self.model
        head = self.model.get_output_embeddings()
        distinct = dict.fromkeys([*middle.parameters(), *head.parameters()])
        return [weight for weight in distinct if weight.requires_grad and len(compat.full_shape(weight)) > 1]


def _batch_of(tokens: Any, pieces: int, rows: int = 1, apart: bool = True) -> Batch:
    """Return a batch in which every row holds these tokens, as equally long pieces."""
    row = Row(tokens, piece_lengths=np.array([len(tokens) // pieces] * pieces), mask=None)
    return make_batch([row] * rows, cross_document_attention=not apart)


def _sample_of(gradient: torch.Tensor) -> torch.Tensor:
    stride = gradient.numel() // _COMPARED_VALUES | 1  # Setting the last bit makes it odd, and never 0.
    return gradient.flatten()[::stride].clone()


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _is_near(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one.log_softmax(-1) - other.log_softmax(-1)).abs().mean())
