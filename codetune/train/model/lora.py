"""LoRA through peft. The rows of new tokens are trained too, or the model could never learn them."""

import logging
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from codetune.errors import UsageError
from codetune.models.peft_compat import trainable_token_layers, trained_token_ids
from codetune.models.tokenizer import load_tokenizer
from codetune.train import compat
from codetune.train.data.inputs import Inputs
from codetune.train.distributed import partitions
from codetune.train.model.build import text_modules
from codetune.train.model.new_tokens import embedding_layers
from codetune.train.settings import TrainSettings

log = logging.getLogger(__name__)


def with_adapters(
    model: PreTrainedModel, settings: TrainSettings, inputs: Inputs, resumed: Path | None
) -> Any:
    """Return the model with LoRA's adapters. A resumed run takes their config from its checkpoint, `resumed`."""
    starts_from_adapter = inputs.model.base is not None
    if resumed:
        config = peft.LoraConfig.from_pretrained(str(resumed))
    elif starts_from_adapter:
        config = _continued_config(model, settings, inputs)
    else:
        config = _new_config(model, settings, inputs)
    base = inputs.model.base or inputs.model  # A model that is no adapter is its own base.
    model.name_or_path = base.id
    config.base_model_name_or_path = base.id
    config.revision = base.revision
    config.inference_mode = False
    config.lora_dropout = 0.0  # peft refuses dropout if any layer cannot have it, so it is added below.
    # peft warns of things that it then handles, such as gpt2's transposed layers and the grown vocabulary.
    warnings.filterwarnings("ignore", category=UserWarning, module="peft")
    # Loading draws random numbers, differently in each ZeRO stage. Seeding again makes the adapters start alike.
    torch.manual_seed(settings.seed)
    with partitions.gathered(*(layer.weight for layer in embedding_layers(model))):
        adapted: Any = peft.get_peft_model(model, config)
    if starts_from_adapter:
        _load_earlier(adapted, inputs.model.weights)
    _adjust_layers(adapted, inputs, settings.lora_dropout)
    return adapted


def _adjust_layers(adapted: Any, inputs: Inputs, dropout: float) -> None:
    """Change how peft's layers save the embeddings, write new tokens' rows and cast their input, and add dropout."""
    # An adapter saves new tokens' rows but not their bias, so a head that has one must be saved whole.
    has_new_bias = bool(inputs.new_ids) and _head_has_bias(adapted)
    compat.save_embeddings_whole(adapted, has_new_bias)
    for layer in trainable_token_layers(adapted):
        compat.write_rows_in_place(layer)
    layers = [layer for layer in adapted.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    for layer in layers:
        compat.keep_input_type(layer)
    if dropout:
        _add_dropout(adapted, layers, dropout)


def _head_has_bias(model: Any) -> bool:
    return getattr(embedding_layers(model)[-1], "bias", None) is not None


def _new_config(model: Any, settings: TrainSettings, inputs: Inputs) -> Any:
    """Return the config of new adapters on every matrix that text passes through."""
    assert settings.lora_rank
    text_parts = text_modules(model) or [model]  # All of a model that reads only text.
    text = {module for part in text_parts for module in part.modules()}
    others = [
        name
        for name, module in model.named_modules()
        if module not in text and isinstance(module, torch.nn.Linear | Conv1D)
    ]
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,  # type: ignore[arg-type]
        target_modules="all-linear",
        exclude_modules=others or None,
        trainable_token_indices=_ids_by_layer(model, inputs.untaught_ids),
    )


def _continued_config(model: Any, settings: TrainSettings, inputs: Inputs) -> Any:
    """Return the config to go on training the adapter that --model names. Refuse another rank or alpha.

    The embedding rows that it trained stay trainable, along with those of every token that its base lacks.
    """
    files = inputs.model
    config = peft.LoraConfig.from_pretrained(str(files.weights))
    asks_other_alpha = settings.lora_alpha and settings.lora_alpha != config.lora_alpha
    if settings.lora_rank != config.r or asks_other_alpha:
        raise UsageError(
            f"{files.id} is an adapter of rank {config.r} and alpha {config.lora_alpha}. "
            f"Pass --lora-rank {config.r} to train it on, or leave that out to merge it and train all weights."
        )
    if config.modules_to_save:  # Another tool trained the embeddings whole, and so will this run.
        if inputs.new_ids:
            raise UsageError(
                f"{files.id} trains whole layers, and cannot take new tokens. Leave out --lora-rank."
            )
        return config
    assert files.base
    earlier = trained_token_ids(config.trainable_token_indices)
    base_size = load_tokenizer(files.base.folder, ignore_code=True).size
    added = range(base_size, inputs.model_tokenizer.size)  # The adapter's tokens that its base lacks.
    config.trainable_token_indices = _ids_by_layer(model, sorted({*earlier, *added, *inputs.untaught_ids}))
    return config


def _load_earlier(adapted: Any, folder: Path) -> None:
    """Load the earlier adapter's LoRA matrices, and any layers that it saved whole.

    Its token rows are not loaded: they are in the embeddings already, and this run may train more of them.
    """
    saved = peft.load_peft_weights(str(folder), "cpu")
    fresh = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    fresh_rows = {name: weight for name, weight in fresh.items() if "trainable_tokens" in name}
    whole_layers = tuple(adapted.peft_config["default"].modules_to_save or ())
    kept = {
        name: weight
        for name, weight in saved.items()
        if "lora_" in name or any(layer in name for layer in whole_layers)
    }
    peft.set_peft_model_state_dict(adapted, kept | fresh_rows)


def _ids_by_layer(model: Any, ids: list[int]) -> dict[str, list[int]] | None:
    """Return the ids whose rows peft is to train, under the name of each embedding layer."""
    layers = embedding_layers(model)
    return {name: ids for name, module in model.named_modules() if module in layers} if ids else None


def _add_dropout(adapted: Any, layers: list[Any], rate: float) -> None:
    """Add dropout to the adapters, except those on stacked experts, which have no input of their own to drop."""
    plain = [layer for layer in layers if not isinstance(layer, peft.tuners.lora.ParamWrapper)]
    for layer in plain:
        compat.set_dropout(layer, rate)
    if len(plain) == len(layers):
        adapted.peft_config["default"].lora_dropout = rate  # Otherwise peft would refuse to load the adapter.
    else:
        log.warning("--lora-dropout cannot act on the experts' adapters, and acts on the others.")
