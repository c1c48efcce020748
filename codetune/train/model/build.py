"""Loads the model, with a row for every token of the run."""

from typing import Any, cast

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedModel,
    set_seed,
)

from codetune.errors import CodetuneError, first_line
from codetune.models.files import ModelFiles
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
        raise _cannot_load(inputs.model.id, error) from error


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
        return cast(PreTrainedModel, AutoModelForCausalLM.from_config(config, **options))
    except (OSError, ValueError) as error:
        raise _cannot_load(inputs.model.id, error) from error


def load_pretrained(files: ModelFiles, **options: Any) -> PreTrainedModel:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            files.id,
            revision=files.revision,
            output_loading_info=True,
            use_kernels=False,  # Or on a GPU, code from the Hub would replace some layers once training starts.
            **options,
        )
    except (OSError, ValueError) as error:
        raise _cannot_load(files.id, error) from error
    if missing := sorted(loaded[1]["missing_keys"]):
        raise CodetuneError(
            f"{files.id} lacks {len(missing)} of its weights, such as {missing[0]}, which would be random. "
            "Pass a whole causal language model as --model."
        )
    return cast(PreTrainedModel, loaded[0])


def _cannot_load(name: str, error: Exception) -> CodetuneError:
    if "trust_remote_code" in str(error):
        return CodetuneError(
            f"{name} runs code from its repository. If you trust it, pass it as --model with --trust-remote-code."
        )
    return CodetuneError(f"{name} cannot be loaded ({first_line(error)}). Check --model.")
