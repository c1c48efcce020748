"""Loads the model and gives it rows for the tokens that it has not met."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GradientCheckpointingLayer,
    PreTrainedModel,
    set_seed,
)
from transformers.integrations import is_deepspeed_zero3_enabled

from codetune.errors import CodetuneError, first_line
from codetune.train.inputs import Inputs
from codetune.train.settings import TrainSettings

log = logging.getLogger(__name__)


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
    _grow_embeddings(model, inputs)
    return cast(PreTrainedModel, model)


def compile_layers(model: torch.nn.Module) -> None:
    """Layer by layer, so that they share one compilation and the checkpoint's names stay as they are."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise CodetuneError("--compile finds no layers that it knows in this model. Leave it out.")
    for layer in layers:
        layer.compile(dynamic=True)


def _grow_embeddings(model: PreTrainedModel, inputs: Inputs) -> None:
    """A new row starts as the mean of the rows of the text that its token stands for. Old rows are not touched."""
    if model.get_input_embeddings().num_embeddings < inputs.tokenizer.size:  # type: ignore[operator]
        model.resize_token_embeddings(inputs.tokenizer.size, mean_resizing=False)
    new = {
        number: token
        for token, number in inputs.tokenizer.ids.items()
        if number >= inputs.model_tokenizer.size
    }
    if not new:
        return
    stands_for = {
        t: text for folder in inputs.folders for t, text in folder.manifest.tokenizer.added_tokens.items()
    }
    known = inputs.model_tokenizer.build()
    parts = {
        n: known.encode(stands_for.get(token, token), add_special_tokens=False).ids
        for n, token in new.items()
    }
    head = model.get_output_embeddings()
    tensors: list[Any] = [model.get_input_embeddings().weight, head.weight, getattr(head, "bias", None)]
    for tensor in {id(tensor): tensor for tensor in tensors if tensor is not None}.values():
        with torch.no_grad(), _whole(tensor):
            for number, ids in parts.items():
                tensor[number] = tensor[ids or [0]].float().mean(dim=0)
    log.info("The model gets %d new tokens, each starting from the text that it stands for.", len(new))


def _whole(parameter: Any) -> AbstractContextManager[Any]:
    if not is_deepspeed_zero3_enabled():
        return nullcontext()
    import deepspeed

    gathered: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters([parameter], modifier_rank=0)
    return gathered


def cannot_load(name: str, error: Exception) -> CodetuneError:
    if "trust_remote_code" in str(error):
        return CodetuneError(
            f"{name} runs code from its repository. If you trust it, pass it as --model with --trust-remote-code."
        )
    return CodetuneError(f"{name} cannot be loaded ({first_line(error)}). Check --model.")
