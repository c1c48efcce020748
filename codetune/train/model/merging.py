"""Merges a checkpoint's adapter into the unquantised base, with one tensor in memory at a time."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import peft
import torch

from codetune.models.adapters import untie_for_merging
from codetune.models.loading import load_pretrained
from codetune.models.peft_compat import adapter_layers
from codetune.models.quantization import dequantized
from codetune.train.data.inputs import Inputs
from codetune.train.model.build import is_quantized
from codetune.train.model.new_tokens import grow_embeddings
from codetune.train.settings import TrainSettings

_SHARD = "5GB"


@torch.no_grad()
def save_merged(checkpoint: Path, folder: Path, settings: TrainSettings, inputs: Inputs) -> None:
    """Save the merged model in fp32, in which small updates are not rounded away, or after QLoRA in the base's type.

    The base is mapped from its files, and each finished tensor from a temporary one, so the system may page both out.
    """
    model = load_pretrained(
        inputs.model,
        merge=False,
        dtype="auto",
        trust_remote_code=settings.trust_remote_code,
        **_on_cpu(inputs),
    )
    if inputs.model.is_quantized:
        model = dequantized(model, keep=lambda weight: _on_disk(weight, folder))
    dtype = model.dtype if is_quantized(settings, inputs) else torch.float32
    grow_embeddings(model, inputs)
    with warnings.catch_warnings(action="ignore"):  # peft warns of tied layers, which are handled here.
        adapted = peft.PeftModel.from_pretrained(model, checkpoint, torch_device="cpu")
        untie_for_merging(adapted)
        for layer in adapter_layers(adapted):
            _merge_in_fp32(layer, dtype, folder)
        model = adapted.merge_and_unload()
    if dtype == torch.float32:  # The weights that had no adapter are still in the base's type.
        for weight in model.parameters():
            if weight.is_floating_point() and weight.dtype != dtype:
                weight.data = _on_disk(weight.data.float(), folder)
    model.save_pretrained(folder, max_shard_size=_SHARD)


def _merge_in_fp32(layer: Any, dtype: torch.dtype, folder: Path) -> None:
    """Merge one layer's adapter in fp32, then move the layer's weights to disk as `dtype`."""
    weights = list(layer.get_base_layer().parameters(recurse=False))
    for weight in weights:
        weight.data = weight.data.float()
    layer.merge()
    for weight in weights:
        weight.data = _on_disk(weight.data.to(dtype), folder)


def _on_disk(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """Return an equal tensor that is mapped from a temporary file. The mapping outlives the file's name."""
    as_bytes = tensor.detach().contiguous().view(-1).view(torch.uint8)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(as_bytes.numpy().data)
        file.flush()
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def _on_cpu(inputs: Inputs) -> dict[str, Any]:
    """Return the options that keep a quantised model off the card, where it would load by default."""
    return {"device_map": {"": "cpu"}} if inputs.model.is_quantized else {}
