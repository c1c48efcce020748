"""Loads the model, with a row for every token of the run."""

from typing import Any, cast

import torch
from transformers import (
    AutoConfig,
    PreTrainedModel,
    set_seed,
)

from codetune.models.loading import auto_class, cannot_load, load_pretrained
from codetune.train.data.inputs import Inputs
from codetune.train.model.new_tokens import grow_embeddings
from codetune.train.settings import TrainSettings


def load_config(settings: TrainSettings, inputs: Inputs) -> Any:
    files = inputs.model
    try:
        return AutoConfig.from_pretrained(
            files.id, revision=files.revision, trust_remote_code=settings.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise cannot_load(inputs.model.id, error) from error


def load_model(settings: TrainSettings, inputs: Inputs, dtype: torch.dtype) -> PreTrainedModel:
    set_seed(settings.seed)
    options = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if not settings.from_scratch:
        model = load_pretrained(inputs.model, **options)
        grow_embeddings(model, inputs)
        return model
    config, tokenizer = load_config(settings, inputs), inputs.tokenizer
    text = config.get_text_config()
    text.vocab_size = max(text.vocab_size, tokenizer.size)
    for name in ("bos_token", "eos_token", "pad_token"):  # The config's ids are another tokenizer's.
        setattr(text, f"{name}_id", tokenizer.ids.get(tokenizer.config.get(name, "")))
    try:
        return cast(PreTrainedModel, auto_class(config.to_dict()).from_config(config, **options))
    except (OSError, ValueError) as error:
        raise cannot_load(inputs.model.id, error) from error


def text_modules(model: Any) -> list[torch.nn.Module] | None:
    """The parts that text passes through, in a model that also has others, such as a vision tower. Else None."""
    if model.config.get_text_config() is model.config or (decoder := model.get_decoder()) is model:
        return None
    return [decoder, model.get_input_embeddings(), model.get_output_embeddings()]


def freeze_all_but_text(model: Any) -> None:
    """The rest gets no gradient, for which DDP would wait."""
    if parts := text_modules(model):
        model.requires_grad_(False)
        for part in parts:
            part.requires_grad_(True)
