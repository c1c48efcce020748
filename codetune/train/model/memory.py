"""Estimates the tensors that a device holds at its peak, from the model's shape alone."""

from dataclasses import dataclass
from typing import Any

import torch

from codetune.models.loading import auto_class
from codetune.train.model.build import is_quantized, load_config, text_modules
from codetune.train.plan import TrainPlan

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 27}  # Each with a copy or two in fp32.

_NF4_BYTES = 0.516  # Half a byte, and a byte of scale for each 64.
_GPU_BUCKETS = 2e9  # DeepSpeed's default buckets for gradients.


@dataclass(frozen=True)
class Setup:
    """What decides a run's memory, apart from the model."""

    tokens: int  # In a batch.
    checkpointing: bool = False
    lora_rank: int | None = None
    quantized: bool = False
    devices: int = 1
    zero: int = 0
    offload_optimizer: bool = False
    offload_weights: bool = False
    width: int = 2  # Bytes of a number in the forward pass.
    gpu: bool = True

    @property
    def autocasts(self) -> bool:
        """Tell whether fp32 weights are cast to half precision in each pass."""
        return self.width == 2 and not self.zero and not self.lora_rank

    @classmethod
    def of(cls, plan: TrainPlan) -> "Setup":
        settings = plan.settings
        hardware = plan.hardware
        zero = (hardware.own_deepspeed or {}).get("zero_optimization", {})
        optimizer, weights = (
            hardware.gpu and (settings.offload or zero.get(name, {}).get("device") in ("cpu", "nvme"))
            for name in ("offload_optimizer", "offload_param")
        )
        return cls(
            tokens=plan.batch_size * plan.inputs.seq_length,
            checkpointing=plan.checkpointing,
            lora_rank=settings.lora_rank,
            quantized=is_quantized(settings, plan.inputs),
            devices=hardware.devices,
            zero=hardware.zero,
            offload_optimizer=optimizer,
            offload_weights=weights and hardware.zero == 3,
            width=4 if hardware.precision == "fp32" else 2,
            gpu=hardware.gpu,
        )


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
        text_weights = {weight for part in text_modules(model) or [model] for weight in part.parameters()}
        inner = [
            matrix.shape
            for matrix in text_weights - {head, model.get_input_embeddings().weight}
            if matrix.dim() > 1
        ]
        plain = sum(sum(size) for size in inner if len(size) == 2)
        stacks = [size for size in inner if len(size) == 3]
        return cls(
            parameters=sum(weight.numel() for weight in model.parameters()),
            frozen=sum(weight.numel() for weight in model.parameters() if weight not in text_weights),
            linear=sum(shape.numel() for shape in inner if len(shape) == 2),
            edges=plain + sum(shape[0] * sum(shape[1:]) for shape in stacks),
            active_edges=plain
            + getattr(text, "num_experts_per_tok", 0) * sum(sum(shape[1:]) for shape in stacks),
            hidden=head.shape[1],
            layers=text.num_hidden_layers,
            vocabulary=head.shape[0],
        )

    def peak_bytes(self, setup: Setup) -> int:
        return int(self.lasting_bytes(setup) + max(self.passing_bytes(setup), self.start_bytes(setup)))

    def trained(self, setup: Setup) -> int:
        return setup.lora_rank * self.edges if setup.lora_rank else self.parameters - self.frozen

    def host_bytes(self, setup: Setup) -> int:
        """Return what offload keeps in RAM, over all ranks."""
        each_rank = 0
        if setup.offload_optimizer:
            share = self.trained(setup) // setup.devices
            # Weights and gradients, each in fp32 and in the run's precision. Only Adam's moments are not pinned.
            each_rank += 2 * _pinned(4 * share) + 2 * _pinned(setup.width * share) + 8 * share
        if setup.offload_weights:
            each_rank += _pinned(setup.width * self.parameters // setup.devices)
        return each_rank * setup.devices

    def lasting_bytes(self, setup: Setup) -> float:
        """Return the bytes of the weights, the gradients and the optimiser's state."""
        trained = self.trained(setup)
        width = setup.width
        share = 1 / setup.devices
        weights: float = self.parameters * (width if setup.zero or setup.lora_rank else 4)
        if setup.quantized:
            weights -= (width - _NF4_BYTES) * self.linear
        if not setup.zero:
            per_trained_weight = 12  # A gradient and Adam's two moments, in fp32.
            if setup.lora_rank:  # The adapter itself.
                per_trained_weight += 4
            if setup.devices > 1:  # DDP keeps the gradients once more.
                per_trained_weight += 4
            return weights + trained * per_trained_weight

        if setup.lora_rank:
            weights += width * trained
        if setup.zero == 3:
            weights = 0 if setup.offload_weights else weights * share
        # An fp32 copy, and Adam's moments.
        optimizer = 0 if setup.offload_optimizer else 12 * trained * share
        if setup.zero == 1:
            gradients: float = width * trained
        else:
            gradients = 0 if setup.offload_optimizer else width * trained * share
        return weights + optimizer + gradients

    def passing_bytes(self, setup: Setup) -> float:
        """Return the most that a forward and backward pass, or the optimiser's step, adds."""
        width = setup.width
        # For each token, a layer keeps about its matrices' inputs and outputs, and its norms' in fp32.
        norm_bytes = 16 if setup.autocasts else 8
        layer = setup.tokens * (width * self.active_edges / self.layers + norm_bytes * self.hidden)
        casts = 2 * self.linear if setup.autocasts else 0
        if setup.checkpointing:
            kept: float = setup.tokens * self.hidden * self.layers * (4 if setup.autocasts else width)
            backward = kept + 1.5 * layer + casts / self.layers
        else:
            kept = layer * self.layers + casts
            backward = kept + 0.5 * layer
        in_a_pass = max(backward, kept + self._loss_bytes(setup)) + self.reducing_bytes(setup)
        if setup.zero == 3:  # The head and two layers are gathered at once.
            in_a_pass += width * (self.vocabulary * self.hidden + 2 * self.linear / self.layers)
        return max(in_a_pass, self.step_bytes(setup))

    def _loss_bytes(self, setup: Setup) -> float:
        """Return what the fused loss holds: a chunk of logits, the hidden states, and the head's gradient."""
        head = self.vocabulary * self.hidden
        chunk = max(LOGITS_AT_ONCE["cuda" if setup.gpu else "cpu"] // self.vocabulary // 256, 1) * 256
        total = (4 + setup.width) * min(
            chunk, setup.tokens
        ) * self.vocabulary + 20 * setup.tokens * self.hidden
        if not setup.lora_rank:
            total += (4 + setup.width) * head
        is_padded = setup.gpu and self.vocabulary % 64 > 0
        if setup.autocasts or is_padded:  # Either takes a copy of the head.
            total += setup.width * head
        return total

    def reducing_bytes(self, setup: Setup) -> float:
        """Return DeepSpeed's buckets, and at stage 2 a batch's gradients beside the sum of the earlier ones."""
        trained = self.trained(setup)
        buckets = min(_GPU_BUCKETS, 4 * trained) if setup.gpu and setup.zero else 0
        if setup.zero == 2 and not setup.offload_optimizer:
            return buckets + setup.width * trained / setup.devices
        return buckets

    def start_bytes(self, setup: Setup) -> float:
        """Return what DeepSpeed's start adds.

        ZeRO 1 and 2 clone a rank's weights on its device, even to offload them.
        """
        return setup.width * self.trained(setup) / setup.devices if setup.zero in (1, 2) else 0

    def step_bytes(self, setup: Setup) -> float:
        """Return what the optimiser's step adds. ZeRO 1 and 2 turn all of a rank's gradients into fp32 at once."""
        if setup.zero in (1, 2) and not setup.offload_optimizer:
            return 4 * self.trained(setup) / setup.devices
        return 0


def _pinned(size: int) -> int:
    """torch rounds a pinned buffer up to a power of two."""
    return 1 << (size - 1).bit_length()
