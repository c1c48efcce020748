"""LoRA through peft. The rows of new tokens are trained too, or the model could never learn them."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedModel

from codetune.train.inputs import Inputs
from codetune.train.model import load_model, new_token_ids
from codetune.train.settings import TrainSettings


def with_adapters(model: PreTrainedModel, settings: TrainSettings, inputs: Inputs) -> Any:
    assert settings.lora_rank
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embeddings] if head.weight is embeddings.weight else [embeddings, head]
    rows = {name: new_token_ids(inputs) for name, module in model.named_modules() if module in layers}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        target_modules="all-linear",
        trainable_token_indices=rows if new_token_ids(inputs) else None,
    )
    # peft warns of things that it then handles, such as gpt2's transposed layers and the grown vocabulary.
    warnings.filterwarnings("ignore", category=UserWarning, module="peft")
    return peft.get_peft_model(model, config)


def save_merged(checkpoint: Path, folder: Path, settings: TrainSettings, inputs: Inputs) -> None:
    """The merged model in `folder`, and the adapter beside it in adapter/."""
    model = peft.PeftModel.from_pretrained(load_model(settings, inputs, torch.float32), checkpoint)
    model.save_pretrained(str(folder / "adapter"))
    model.merge_and_unload().save_pretrained(folder)
