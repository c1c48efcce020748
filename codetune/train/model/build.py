"""Loads the model, with a row for every token of the run."""

from typing import Any, cast

import torch
from transformers import AutoConfig, PreTrainedModel, set_seed

from codetune.errors import CodetuneError, UsageError
from codetune.models.loading import UNPACKED, auto_class, cannot_load, load_pretrained
from codetune.models.quantization import nf4, require_bitsandbytes
from codetune.train.data.inputs import Inputs
from codetune.train.model.new_tokens import grow_embeddings
from codetune.train.settings import TrainSettings


def load_config(settings: TrainSettings, inputs: Inputs) -> Any:
    files = inputs.model.base or inputs.model
    try:
        return AutoConfig.from_pretrained(
            files.source, revision=files.revision, trust_remote_code=settings.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise cannot_load(inputs.model.id, error) from error


def load_model(
    settings: TrainSettings, inputs: Inputs, dtype: torch.dtype, device: torch.device | None = None
) -> PreTrainedModel:
    """Load the model, straight onto `device` if one is given, or build it anew for --from-scratch.

    If --model is an adapter, it is merged into its base, unless --lora-rank is given to go on training it.
    """
    set_seed(settings.seed)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if settings.from_scratch:
        return _with_random_weights(settings, inputs, options)
    if device:
        options["device_map"] = {"": device}
    if settings.quantize == "4bit" and not inputs.model.is_quantized:
        options["quantization_config"] = nf4(dtype)
    model: PreTrainedModel = load_pretrained(inputs.model, merge=not settings.lora_rank, **options)
    grow_embeddings(model, inputs)
    return model


def _with_random_weights(settings: TrainSettings, inputs: Inputs, options: dict[str, Any]) -> PreTrainedModel:
    """Build the model of --from-scratch, which has the architecture of --model and the tokens of the shards."""
    config = load_config(settings, inputs)
    tokenizer = inputs.tokenizer
    text = config.get_text_config()
    text.vocab_size = max(text.vocab_size, tokenizer.size)
    for name in ("bos_token", "eos_token", "pad_token"):  # The config's ids are another tokenizer's.
        token = tokenizer.config.get(name, "")
        setattr(text, f"{name}_id", tokenizer.ids.get(token))
    try:
        return cast(PreTrainedModel, auto_class(config.to_dict()).from_config(config, **options))
    except (OSError, ValueError) as error:
        raise cannot_load(inputs.model.id, error) from error


def is_quantized(settings: TrainSettings, inputs: Inputs) -> bool:
    return settings.quantize != "none" or inputs.model.is_quantized


def check_quantization(settings: TrainSettings, inputs: Inputs, zero: int) -> None:
    """Refuse at the start a quantised model that could not be trained or exported. `zero` is the stage of ZeRO."""
    model = inputs.model
    if not settings.from_scratch and model.quantization not in (None, "bitsandbytes", *UNPACKED):
        raise CodetuneError(
            f"{model.id} is quantised with {model.quantization}, into which nothing can be merged. "
            "Pass the model that it was made from, with --lora-rank and --quantize 4bit."
        )
    has_adapters = bool(settings.lora_rank or model.base)
    loads_quantized = model.is_quantized and not settings.from_scratch
    if loads_quantized and (zero == 3 or not has_adapters):
        raise UsageError(
            f"{model.id} is quantised, so only adapters can be trained. Pass --lora-rank, and no --zero 3."
        )
    if is_quantized(settings, inputs) and not settings.dry_run:
        require_bitsandbytes()


def can_load_in_parts(settings: TrainSettings, inputs: Inputs) -> bool:
    """Tell whether ZeRO-3 may load only this rank's part. peft needs whole weights for adapters and stacked experts."""
    has_experts = hasattr(load_config(settings, inputs).get_text_config(), "num_experts_per_tok")
    return not inputs.model.base and not (settings.lora_rank and has_experts)


def text_modules(model: Any) -> list[torch.nn.Module] | None:
    """Return the parts that text passes through, in a model that also has a vision tower or the like, or else None."""
    if model.config.get_text_config() is model.config or (decoder := model.get_decoder()) is model:
        return None
    return [decoder, model.get_input_embeddings(), model.get_output_embeddings()]


def freeze_all_but_text(model: Any) -> None:
    """Freeze the parts that text never reaches. They get no gradient, for which DDP would wait."""
    if parts := text_modules(model):
        model.requires_grad_(False)
        for part in parts:
            part.requires_grad_(True)
