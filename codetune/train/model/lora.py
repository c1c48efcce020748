"""LoRA through peft. The rows of new tokens are trained too, or the model could never learn them."""

import logging
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from codetune.train import compat
from codetune.train.data.inputs import Inputs
from codetune.train.model.build import load_model, text_modules
from codetune.train.model.new_tokens import embedding_layers
from codetune.train.settings import TrainSettings

log = logging.getLogger(__name__)


def with_adapters(
    model: PreTrainedModel, settings: TrainSettings, inputs: Inputs, resumed: Path | None
) -> Any:
    """A resumed run keeps the adapters that it had, whichever version chose them."""
    config = peft.LoraConfig.from_pretrained(str(resumed)) if resumed else _config(model, settings, inputs)
    config.inference_mode, config.lora_dropout = False, 0.0
    # peft warns of things that it then handles, such as gpt2's transposed layers and the grown vocabulary.
    warnings.filterwarnings("ignore", category=UserWarning, module="peft")
    adapted = peft.get_peft_model(model, config)
    for layer in compat.trainable_token_layers(adapted):
        compat.keep_token_ids_on_device(layer)
    layers = [layer for layer in adapted.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    for layer in layers:
        layer.cast_input_dtype_enabled = False  # To fp32, which autocast would undo, keeping a second copy.
    if settings.lora_dropout:
        _add_dropout(adapted, layers, settings.lora_dropout)
    return adapted


def _config(model: Any, settings: TrainSettings, inputs: Inputs) -> Any:
    assert settings.lora_rank
    layers, untaught = embedding_layers(model), inputs.untaught_ids
    rows = {name: untaught for name, module in model.named_modules() if module in layers}
    text = {module for part in text_modules(model) or [model] for module in part.modules()}
    others = [
        name
        for name, module in model.named_modules()
        if module not in text and isinstance(module, torch.nn.Linear | Conv1D)
    ]
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        target_modules="all-linear",
        exclude_modules=others or None,
        trainable_token_indices=rows if untaught else None,
    )


def _add_dropout(adapted: Any, layers: list[Any], rate: float) -> None:
    """An adapter on stacked experts is added to their weights, so it has no input of its own to drop."""
    plain = [layer for layer in layers if not isinstance(layer, peft.tuners.lora.ParamWrapper)]
    for layer in plain:
        layer.lora_dropout["default"] = torch.nn.Dropout(rate)
    if len(plain) == len(layers):
        adapted.peft_config["default"].lora_dropout = rate  # Otherwise peft would refuse to load the adapter.
    else:
        log.warning("--lora-dropout cannot act on the experts' adapters, and acts on the others.")


def save_merged(checkpoint: Path, folder: Path, settings: TrainSettings, inputs: Inputs) -> None:
    """The merged model in `folder`, and the adapter beside it in adapter/."""
    model = peft.PeftModel.from_pretrained(load_model(settings, inputs, torch.float32), checkpoint)
    model.save_pretrained(str(folder / "adapter"))
    model.merge_and_unload().save_pretrained(folder)
