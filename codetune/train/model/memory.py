"""Estimates the tensors that a device holds at its peak, from the model's shape alone."""

from dataclasses import dataclass
from typing import Any

import torch

from codetune.models.loading import auto_class
from codetune.train.model.build import is_quantized, load_config, text_modules
from codetune.train.plan import TrainPlan

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 27}  # Each with a copy or two in fp32.
_CHUNK_MULTIPLE = 256  # The tokens whose logits are computed at once are a multiple of this.
HEAD_ALIGNMENT = 64  # Tensor cores are far slower on other widths, such as SPy's 49,226.

_NF4_BYTES = 0.516  # Half a byte, and a byte of scale for each 64.
_GPU_BUCKETS = 2e9  # DeepSpeed's default buckets for gradients.

_FP32 = 4  # Bytes of a number.
_HALF = 2
_ADAM_MOMENTS = 2 * _FP32  # For each trained weight.
# For each hidden value: the last norm's tensors, the trained positions and their gradient.
_HEAD_INPUT_BYTES = 5 * _FP32
_LAYERS_GATHERED = 2  # By ZeRO-3, at once.
_BACKWARD_LAYERS = 0.5  # A layer's backward pass needs about this share of what its forward pass kept.


@dataclass(frozen=True)
class Setup:
    """What decides a run's memory, apart from the model."""

    tokens: int  # In a batch.
    checkpointing: bool = False
    lora_rank: int | None = None
    quantized: bool = False
    devices: int = 1
    zero: int = 0  # The stage of ZeRO, or 0 without DeepSpeed.
    offload_optimizer: bool = False
    offload_weights: bool = False
    width: int = 2  # Bytes of a number in the forward pass.
    gpu: bool = True

    @property
    def autocasts(self) -> bool:
        """Tell whether fp32 weights are cast to half precision in each pass."""
        return self.width == _HALF and not self.zero and not self.lora_rank

    @property
    def share_of_a_rank(self) -> float:
        """Return the share that one rank holds of whatever ZeRO splits."""
        return 1 / self.devices

    @classmethod
    def of(cls, plan: TrainPlan) -> "Setup":
        settings = plan.settings
        hardware = plan.hardware
        return cls(
            tokens=plan.batch_size * plan.inputs.seq_length,
            checkpointing=plan.checkpointing,
            lora_rank=settings.lora_rank,
            quantized=is_quantized(settings, plan.inputs),
            devices=hardware.devices,
            zero=hardware.zero,
            offload_optimizer=_offloads(plan, "offload_optimizer"),
            offload_weights=_offloads(plan, "offload_param") and hardware.zero == 3,
            width=_FP32 if hardware.precision == "fp32" else _HALF,
            gpu=hardware.gpu,
        )


def _offloads(plan: TrainPlan, section: str) -> bool:
    """Tell whether --offload, or this section of the user's own DeepSpeed config, moves something off the card."""
    zero = (plan.hardware.own_deepspeed or {}).get("zero_optimization", {})
    in_config = zero.get(section, {}).get("device") in ("cpu", "nvme")
    return plan.hardware.gpu and (plan.settings.offload or in_config)


def empty_model(plan: TrainPlan) -> Any:
    """Return the run's model with shapes, but no weights."""
    config = load_config(plan.settings, plan.inputs)
    text = config.get_text_config()
    text.vocab_size = max(text.vocab_size, plan.inputs.tokenizer.size)
    return _without_weights(config, plan.settings.trust_remote_code)


def _without_weights(config: Any, trust_remote_code: bool) -> Any:
    with torch.device("meta"):
        return auto_class(config.to_dict()).from_config(config, trust_remote_code=trust_remote_code)


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    frozen: int  # Of a vision tower and the like.
    linear: int  # Weights of the layers' plain matrices, which alone can be quantised.
    edges: int  # The inputs and outputs of all matrices in the layers, which is LoRA's size at rank 1.
    active_edges: float  # Of those, what one token passes.
    hidden: int
    layers: int
    vocabulary: int

    @classmethod
    def of(cls, plan: TrainPlan) -> "ModelShape":
        return cls.of_model(empty_model(plan))

    @classmethod
    def of_config(cls, config: Any) -> "ModelShape":
        return cls.of_model(_without_weights(config, trust_remote_code=False))

    @classmethod
    def of_model(cls, model: Any) -> "ModelShape":
        text = model.config.get_text_config()
        head = model.get_output_embeddings().weight
        text_parts = text_modules(model) or [model]  # All of a model that reads only text.
        text_weights = {weight for part in text_parts for weight in part.parameters()}
        in_layers = text_weights - {head, model.get_input_embeddings().weight}
        matrices = [weight for weight in in_layers if weight.dim() == 2]
        matrix_edges = sum(sum(matrix.shape) for matrix in matrices)
        expert_stacks = [weight for weight in in_layers if weight.dim() == 3]  # A matrix for each expert.
        expert_edges = 0
        active_expert_edges = 0
        for stack in expert_stacks:
            experts, rows, columns = stack.shape
            expert_edges += experts * (rows + columns)
            active_expert_edges += getattr(text, "num_experts_per_tok", 0) * (rows + columns)
        return cls(
            parameters=sum(weight.numel() for weight in model.parameters()),
            frozen=sum(weight.numel() for weight in model.parameters() if weight not in text_weights),
            linear=sum(matrix.numel() for matrix in matrices),
            edges=matrix_edges + expert_edges,
            active_edges=matrix_edges + active_expert_edges,
            hidden=head.shape[1],
            layers=text.num_hidden_layers,
            vocabulary=head.shape[0],
        )

    def peak_bytes(self, setup: Setup) -> int:
        return int(self.lasting_bytes(setup) + max(self.passing_bytes(setup), self.start_bytes(setup)))

    def trained(self, setup: Setup) -> int:
        """Return the number of weights that are trained."""
        return setup.lora_rank * self.edges if setup.lora_rank else self.parameters - self.frozen

    def host_bytes(self, setup: Setup) -> int:
        """Return what offload keeps in RAM, over all ranks."""
        each_rank = 0
        if setup.offload_optimizer:
            share = self.trained(setup) // setup.devices
            in_both_precisions = _pinned(_FP32 * share) + _pinned(setup.width * share)
            weights_and_gradients = 2 * in_both_precisions
            each_rank += weights_and_gradients + _ADAM_MOMENTS * share
        if setup.offload_weights:
            each_rank += _pinned(setup.width * self.parameters // setup.devices)
        return each_rank * setup.devices

    def lasting_bytes(self, setup: Setup) -> float:
        """Return the bytes of the weights, the gradients and the optimiser's state."""
        return self._weight_bytes(setup) + self._gradient_bytes(setup) + self._optimizer_bytes(setup)

    def _weight_bytes(self, setup: Setup) -> float:
        """Return the bytes of a device's weights. Without DeepSpeed, those that are trained stay in fp32."""
        trained_width = setup.width if setup.zero else _FP32
        total: float
        if setup.lora_rank:
            total = setup.width * self.parameters + trained_width * self.trained(setup)
        else:
            total = trained_width * self.parameters
        if setup.quantized:
            total -= (setup.width - _NF4_BYTES) * self.linear
        if setup.zero == 3:
            return 0 if setup.offload_weights else total * setup.share_of_a_rank
        return total

    def _gradient_bytes(self, setup: Setup) -> float:
        """Return the bytes of a device's gradients. From stage 2 on, ZeRO splits them and may offload them."""
        trained = self.trained(setup)
        if not setup.zero:
            copies = 2 if setup.devices > 1 else 1  # DDP keeps the gradients once more.
            return copies * _FP32 * trained
        if setup.zero == 1:
            return setup.width * trained
        return 0 if setup.offload_optimizer else setup.width * trained * setup.share_of_a_rank

    def _optimizer_bytes(self, setup: Setup) -> float:
        """Return the bytes of Adam's moments, and under ZeRO of the optimiser's own copy of the weights in fp32."""
        trained = self.trained(setup)
        if not setup.zero:
            return _ADAM_MOMENTS * trained
        return 0 if setup.offload_optimizer else (_FP32 + _ADAM_MOMENTS) * trained * setup.share_of_a_rank

    def passing_bytes(self, setup: Setup) -> float:
        """Return the most that a forward and backward pass, or the optimiser's step, adds to the lasting bytes."""
        return max(self._forward_and_backward_bytes(setup), self.step_bytes(setup))

    def _forward_and_backward_bytes(self, setup: Setup) -> float:
        """Return a pass's peak: kept activations, the larger of one layer's work and the loss, and ZeRO's buffers."""
        layer = self._layer_bytes(setup)
        cast_weights = _HALF * self.linear if setup.autocasts else 0
        if setup.checkpointing:  # Only each layer's input is kept, and one layer at a time is computed again.
            input_width = _FP32 if setup.autocasts else setup.width
            kept: float = setup.tokens * self.hidden * self.layers * input_width
            recomputed = layer + cast_weights / self.layers
        else:
            kept = layer * self.layers + cast_weights
            recomputed = 0
        in_the_layers = recomputed + _BACKWARD_LAYERS * layer
        in_a_pass = kept + max(in_the_layers, self._loss_bytes(setup)) + self.reducing_bytes(setup)
        if setup.zero == 3:  # It gathers the whole embeddings and a few whole layers at a time.
            gathered = self.vocabulary * self.hidden + _LAYERS_GATHERED * self.linear / self.layers
            in_a_pass += setup.width * gathered
        return in_a_pass

    def _layer_bytes(self, setup: Setup) -> float:
        """Return what one layer keeps for the backward pass: its matrices' inputs and outputs, and its norms'."""
        of_matrices = setup.width * self.active_edges / self.layers
        norm_tensors = 4 if setup.autocasts else 2
        of_norms = norm_tensors * _FP32 * self.hidden
        return setup.tokens * (of_matrices + of_norms)

    def _loss_bytes(self, setup: Setup) -> float:
        """Return what the fused loss holds: a chunk of logits, the hidden states, and the head's gradient."""
        head = self.vocabulary * self.hidden
        at_once = LOGITS_AT_ONCE["cuda" if setup.gpu else "cpu"]
        chunk = min(tokens_in_a_chunk(at_once, self.vocabulary), setup.tokens)
        in_both_precisions = _FP32 + setup.width
        logits = in_both_precisions * chunk * self.vocabulary
        head_input = _HEAD_INPUT_BYTES * setup.tokens * self.hidden
        head_gradient = 0 if setup.lora_rank else in_both_precisions * head
        is_padded = setup.gpu and self.vocabulary % HEAD_ALIGNMENT > 0
        head_copy = setup.width * head if setup.autocasts or is_padded else 0  # Cast, or padded.
        return logits + head_input + head_gradient + head_copy

    def reducing_bytes(self, setup: Setup) -> float:
        """Return what summing gradients takes: DeepSpeed's buckets, and under ZeRO-2 one batch's gradients."""
        trained = self.trained(setup)
        buckets = min(_GPU_BUCKETS, _FP32 * trained) if setup.gpu and setup.zero else 0
        if setup.zero == 2 and not setup.offload_optimizer:
            return buckets + setup.width * trained * setup.share_of_a_rank
        return buckets

    def start_bytes(self, setup: Setup) -> float:
        """Return what DeepSpeed's start adds.

        ZeRO 1 and 2 clone a rank's weights on its device, even to offload them.
        """
        return setup.width * self.trained(setup) * setup.share_of_a_rank if setup.zero in (1, 2) else 0

    def step_bytes(self, setup: Setup) -> float:
        """Return what the optimiser's step adds. ZeRO 1 and 2 turn all of a rank's gradients into fp32 at once."""
        if setup.zero in (1, 2) and not setup.offload_optimizer:
            return _FP32 * self.trained(setup) * setup.share_of_a_rank
        return 0


def tokens_in_a_chunk(logits_at_once: int, vocabulary: int) -> int:
    """Return for how many tokens the loss computes logits at once."""
    multiples = logits_at_once // vocabulary // _CHUNK_MULTIPLE
    return max(multiples, 1) * _CHUNK_MULTIPLE


def _pinned(size: int) -> int:
    """Return the bytes that a pinned buffer takes, which torch rounds up to a power of two."""
    return 1 << (size - 1).bit_length()
