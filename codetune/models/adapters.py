"""Puts a LoRA adapter, codetune's or another tool's, on its base model."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import safe_open

from codetune.errors import CodetuneError, first_line
from codetune.files import read_json
from codetune.models.files import ModelFiles
from codetune.models.peft_compat import trainable_token_layers, trained_token_ids
from codetune.models.tokenizer import load_tokenizer

_WEIGHTS = "adapter_model.safetensors"
_EMBEDDINGS = ("embed_tokens.", "lm_head.", "wte.", "embed_in.", "embed_out.")


def with_adapter(model: Any, files: ModelFiles, config: Any = None) -> Any:
    """Put the adapter in `files` on its base, with a row for each of its tokens. `config` replaces its saved one."""
    token_count = load_tokenizer(files.folder, files.id, ignore_code=True).size
    rows = len(model.get_input_embeddings().weight)
    indices = read_json(files.weights / "adapter_config.json").get("trainable_token_indices")
    if max(trained_token_ids(indices), default=0) >= token_count:
        raise CodetuneError(
            f"{files.id} trains tokens that its base lacks. Put its own tokenizer's files beside it."
        )
    # Embeddings that were saved whole load only into a matrix of their own size.
    wanted = _saved_rows(files.weights) or max(token_count, rows)
    if wanted != rows:
        model.resize_token_embeddings(wanted, mean_resizing=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(model, files.weights, config=config, torch_device="cpu")
    except (OSError, ValueError, RuntimeError, IndexError, UserWarning) as error:
        raise CodetuneError(
            f"The adapter in {files.id} does not fit its base ({first_line(error):.200}). "
            "Check base_model_name_or_path in its adapter_config.json."
        ) from error


def with_rows_of_adapter(model: Any, files: ModelFiles) -> Any:
    """Return the base `model` with the adapter's trained token rows merged in, but without its LoRA matrices."""
    config: Any = peft.PeftConfig.from_pretrained(str(files.weights))
    # Initialisations such as PiSSA change the base's weights whenever the adapter is loaded. The default does not.
    config.init_lora_weights = True
    adapted = with_adapter(model, files, config)
    for layer in trainable_token_layers(adapted):
        layer.merge()
    return adapted.unload()


def untie_for_merging(adapted: Any) -> None:
    """Copy a head that shares the embeddings' matrix if either has LoRA, or merging one would change both.

    If the adapter changes either, or saves whole layers, the config is updated to say whether they are still tied.
    """
    ends = (adapted.get_input_embeddings(), adapted.get_output_embeddings())
    is_adapted = any(isinstance(end, peft.tuners.lora.LoraLayer) for end in ends)
    embeddings, head = (getattr(end, "base_layer", end) for end in ends)
    if is_adapted and head.weight is embeddings.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    if is_adapted or adapted.peft_config["default"].modules_to_save:
        is_tied = head.weight is embeddings.weight
        adapted.config.tie_word_embeddings = is_tied
        adapted.config.get_text_config().tie_word_embeddings = is_tied


def _saved_rows(folder: Path) -> int | None:
    """Return the rows of the embeddings if another tool saved them whole, perhaps padded."""
    if not (folder / _WEIGHTS).exists():
        return None
    with safe_open(folder / _WEIGHTS, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            is_embedding = any(part in name for part in _EMBEDDINGS)
            if is_embedding and name.endswith(".weight") and "lora_" not in name:
                return int(file.get_slice(name).get_shape()[0])
    return None
