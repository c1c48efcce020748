"""Estimates the memory that a device will need, from the model's shape alone."""

import torch

from codetune.models.loading import auto_class
from codetune.train.model.build import load_config
from codetune.train.plan import TrainPlan

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 27}  # At 10 bytes each; compiled, at 4.


def memory_per_device(plan: TrainPlan) -> int:
    settings, hardware = plan.settings, plan.hardware
    config = load_config(settings, plan.inputs)
    with torch.device("meta"):
        model = auto_class(config.to_dict()).from_config(config, trust_remote_code=settings.trust_remote_code)
    config, head = config.get_text_config(), model.get_output_embeddings().weight
    embeddings = (head, model.get_input_embeddings().weight)
    matrices = [p for p in model.parameters() if p.dim() == 2 and not any(p is e for e in embeddings)]
    width = 4 if hardware.precision == "fp32" else 2

    parameters = trained = sum(parameter.numel() for parameter in model.parameters())
    if settings.lora_rank:
        trained = sum(settings.lora_rank * sum(matrix.shape) for matrix in matrices)
    if hardware.uses_deepspeed:  # Weights and gradients as computed with; Adam's moments and an fp32 copy.
        weights, gradients, optimiser = width * parameters, width * trained, 12.0 * trained
    else:  # fp32 weights, beside their cast for the forward pass.
        weights = width * parameters if settings.lora_rank else (4 + width % 4) * parameters
        gradients, optimiser = 4 * trained, 8.0 * trained
    zero = (hardware.own_deepspeed or {}).get("zero_optimization", {})

    def on_device(size: float, shared_from: int, offload: str) -> float:
        if hardware.zero < shared_from:
            return size
        offloaded = settings.offload or zero.get(offload, {}).get("device") in ("cpu", "nvme")
        return 0 if offloaded and hardware.gpu else size / hardware.devices

    # With LoRA the model is loaded whole, and shared out only after it has reached the device.
    state = weights if settings.lora_rank else on_device(weights, 3, "offload_param")
    state += on_device(gradients, 2, "offload_optimizer")
    state += on_device(optimiser, 1, "offload_optimizer")

    # The backward pass keeps about the input and output of each matrix, and each layer's norms in fp32.
    layers = config.num_hidden_layers
    per_token = width * sum(sum(matrix.shape) for matrix in matrices) + 16 * config.hidden_size * layers
    if settings.gradient_checkpointing:
        per_token = per_token / layers + 4 * config.hidden_size * layers
    tokens = settings.batch_size * plan.inputs.seq_length
    loss = 6 * head.numel() + 10 * min(LOGITS_AT_ONCE["cuda" if hardware.gpu else "cpu"], tokens * len(head))
    return int(state + per_token * tokens + loss)
