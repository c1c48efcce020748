"""LoRA through peft. The rows of new tokens are trained too, or the model could never learn them."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedModel

from codetune.train import compat
from codetune.train.data.inputs import Inputs
from codetune.train.model.build import load_model
from codetune.train.model.new_tokens import embedding_layers
from codetune.train.settings import TrainSettings


def with_adapters(model: PreTrainedModel, settings: TrainSettings, inputs: Inputs) -> Any:
    assert settings.lora_rank
    layers, untaught = embedding_layers(model), _untaught_ids(inputs)
    rows = {name: untaught for name, module in model.named_modules() if module in layers}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        target_modules="all-linear",
        trainable_token_indices=rows if untaught else None,
    )
    # peft warns of things that it then handles, such as gpt2's transposed layers and the grown vocabulary.
    warnings.filterwarnings("ignore", category=UserWarning, module="peft")
    adapted = peft.get_peft_model(model, config)
    for layer in compat.trainable_token_layers(adapted):
        compat.keep_token_ids_on_device(layer)
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = (
                False  # To fp32, which autocast would undo, keeping a second copy.
            )
    return adapted


def save_merged(checkpoint: Path, folder: Path, settings: TrainSettings, inputs: Inputs) -> None:
    """The merged model in `folder`, and the adapter beside it in adapter/."""
    model = peft.PeftModel.from_pretrained(load_model(settings, inputs, torch.float32), checkpoint)
    model.save_pretrained(str(folder / "adapter"))
    model.merge_and_unload().save_pretrained(folder)


def _untaught_ids(inputs: Inputs) -> list[int]:
    """The new tokens, and those of a chat template that is new to the model: a base model has hardly seen them."""
    templates = "".join(
        str(folder.tokenizer.chat_template)
        for folder in inputs.folders
        if folder.manifest.kind == "conversations"
        and folder.tokenizer.chat_template != inputs.model_tokenizer.chat_template
    )
    added = inputs.model_tokenizer.definition["added_tokens"]
    spelled = [token["id"] for token in added if token["special"] and token["content"] in templates]
    return [*spelled, *inputs.new_ids]
