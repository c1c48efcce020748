"""Loads the model, with a row for every token of the run."""

from typing import Any, cast

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GradientCheckpointingLayer,
    PreTrainedModel,
    set_seed,
)

from codetune.errors import CodetuneError, first_line
from codetune.train.inputs import Inputs
from codetune.train.new_tokens import grow_embeddings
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
    config = load_config(settings, inputs)
    options = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    model: PreTrainedModel
    try:
        if settings.from_scratch:
            config.get_text_config().vocab_size = max(
                config.get_text_config().vocab_size, inputs.tokenizer.size
            )
            for name in ("bos_token", "eos_token", "pad_token"):  # The config's ids are another tokenizer's.
                setattr(
                    config.get_text_config(),
                    f"{name}_id",
                    inputs.tokenizer.ids.get(inputs.tokenizer.config.get(name, "")),
                )
            model = AutoModelForCausalLM.from_config(config, **options)
            return model
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            inputs.model.id,
            revision=inputs.model.revision,
            config=config,
            output_loading_info=True,
            use_kernels=False,  # Or on a GPU, code from the Hub would replace the layers that were probed.
            **options,
        )
    except (OSError, ValueError) as error:
        raise cannot_load(inputs.model.id, error) from error
    model, report = loaded[0], loaded[1]
    if missing := sorted(report["missing_keys"]):
        raise CodetuneError(
            f"{inputs.model.id} lacks {len(missing)} of its weights, such as {missing[0]}, which would start random. "
            "Pass a whole causal language model as --model."
        )
    grow_embeddings(model, inputs)
    return cast(PreTrainedModel, model)


def compile_layers(model: torch.nn.Module) -> None:
    """Layer by layer, so that they share one compilation and the checkpoint's names stay as they are."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise CodetuneError("--compile finds no layers that it knows in this model. Leave it out.")
    for layer in layers:
        layer.compile(dynamic=True)


def cannot_load(name: str, error: Exception) -> CodetuneError:
    if "trust_remote_code" in str(error):
        return CodetuneError(
            f"{name} runs code from its repository. If you trust it, pass it as --model with --trust-remote-code."
        )
    return CodetuneError(f"{name} cannot be loaded ({first_line(error)}). Check --model.")
