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
        own = {weight for part in text_modules(model) or [model] for weight in part.parameters()}
        inner = [w.shape for w in own - {head, model.get_input_embeddings().weight} if w.dim() > 1]
        plain = sum(sum(s) for s in inner if len(s) == 2)
        stacks = [s for s in inner if len(s) == 3]
        return cls(
            parameters=sum(weight.numel() for weight in model.parameters()),
            frozen=sum(weight.numel() for weight in model.parameters() if weight not in own),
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
        """Weights, gradients and the optimiser's state."""
        trained = self.trained(setup)
        width = setup.width
        share = 1 / setup.devices
        weights = (width if setup.zero or setup.lora_rank else 4.0) * self.parameters
        weights -= setup.quantized * (width - _NF4_BYTES) * self.linear
        if not setup.zero:  # What is trained is in fp32, and DDP keeps the gradients once more.
            return weights + trained * (12 + 4 * bool(setup.lora_rank) + 4 * (setup.devices > 1))
        weights += width * trained * bool(setup.lora_rank)
        if setup.zero == 3:
            weights *= share * (not setup.offload_weights)
        # An fp32 copy and Adam's moments, with the gradients as they are computed.
        state = 0 if setup.offload_optimizer else trained * share * (12 + width * (setup.zero > 1))
        return weights + state + width * trained * (setup.zero == 1)

    def passing_bytes(self, setup: Setup) -> float:
        """The most that a forward and backward pass, or the optimiser's step, adds."""
        width = setup.width
        head = self.vocabulary * self.hidden
        is_half = setup.width == 2
        autocast = is_half and not setup.zero and not setup.lora_rank  # Over fp32 weights.
        # For each token, a layer keeps about its matrices' inputs and outputs, and its norms' in fp32.
        layer = setup.tokens * (
            width * self.active_edges / self.layers + _norm_bytes(setup, autocast) * self.hidden
        )
        casts = 2 * self.linear * autocast
        if setup.checkpointing:
            kept: float = setup.tokens * self.hidden * self.layers * (4 if autocast else width)
            backward = kept + 1.5 * layer + casts / self.layers
        else:
            kept = layer * self.layers + casts
            backward = kept + 0.5 * layer
        rows = max(LOGITS_AT_ONCE["cuda" if setup.gpu else "cpu"] // self.vocabulary // 256, 1) * 256
        loss: float = (4 + width) * min(
            rows, setup.tokens
        ) * self.vocabulary + 20 * setup.tokens * self.hidden
        loss += 0 if setup.lora_rank else head * (4 + width + 2 * autocast)
        loss += width * head * (setup.gpu and not autocast and self.vocabulary % 64 > 0)  # Padded.
        gathered = width * (head + 2 * self.linear / self.layers) * (setup.zero == 3)
        return max(max(backward, kept + loss) + gathered + self.reducing_bytes(setup), self.step_bytes(setup))

    def reducing_bytes(self, setup: Setup) -> float:
        """Return DeepSpeed's buckets, and at stage 2 a batch's gradients beside the sum of the earlier ones."""
        trained = self.trained(setup)
        buckets = min(_GPU_BUCKETS, 4 * trained) if setup.gpu and setup.zero else 0
        if setup.zero == 2 and not setup.offload_optimizer:
            return buckets + setup.width * trained / setup.devices
        return buckets

    def start_bytes(self, setup: Setup) -> float:
        """ZeRO 1 and 2 clone a rank's share of the weights on its device, even to offload them."""
        return setup.width * self.trained(setup) / setup.devices if setup.zero in (1, 2) else 0

    def step_bytes(self, setup: Setup) -> float:
        """ZeRO 1 and 2 turn all of a rank's gradients into fp32 at once."""
        return (
            4 * self.trained(setup) / setup.devices * (setup.zero in (1, 2) and not setup.offload_optimizer)
        )


def _pinned(size: int) -> int:
    """torch rounds a pinned buffer up to a power of two."""
    return 1 << (size - 1).bit_length()


def _norm_bytes(setup: Setup, autocast: bool) -> int:
    return 16 if autocast else 8
