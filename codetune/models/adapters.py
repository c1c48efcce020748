"""Puts a LoRA adapter, codetune's or another tool's, on its base model."""

import warnings
from pathlib import Path
from typing import Any

import peft
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors import safe_open

from codetune.errors import CodetuneError, first_line
from codetune.files import read_json
from codetune.models.files import ModelFiles
from codetune.models.tokenizer import load_tokenizer

_WEIGHTS = "adapter_model.safetensors"
_EMBEDDINGS = ("embed_tokens.", "lm_head.", "wte.", "embed_in.", "embed_out.")


def with_adapter(model: Any, files: ModelFiles) -> Any:
    own, rows = (
        load_tokenizer(files.folder, files.id, ignore_code=True).size,
        len(model.get_input_embeddings().weight),
    )
    trained = read_json(files.weights / "adapter_config.json").get("trainable_token_indices") or []
    if any(
        max(ids, default=0) >= own for ids in (trained.values() if isinstance(trained, dict) else [trained])
    ):
        raise CodetuneError(
            f"{files.id} trains tokens that its base lacks. Put its own tokenizer's files beside it."
        )
    if (wanted := _saved_rows(files.weights) or max(own, rows)) != rows:
        model.resize_token_embeddings(wanted, mean_resizing=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(model, files.weights, torch_device="cpu")
    except (OSError, ValueError, RuntimeError, IndexError, UserWarning) as error:
        raise CodetuneError(
            f"The adapter in {files.id} does not fit its base ({first_line(error):.200}). "
            "Check base_model_name_or_path in its adapter_config.json."
        ) from error


def with_rows_of_adapter(model: Any, files: ModelFiles) -> Any:
    """The base, with only the embeddings that the adapter has trained."""
    adapted = with_adapter(model, files)
    for layer in adapted.modules():
        if isinstance(layer, TrainableTokensLayer):
            layer.merge()
    return adapted.unload()


def _saved_rows(folder: Path) -> int | None:
    """Other tools save the embeddings whole, perhaps padded."""
    if not (folder / _WEIGHTS).exists():
        return None
    with safe_open(folder / _WEIGHTS, "pt") as file:
        ends = [name for name in file.keys() if any(part in name for part in _EMBEDDINGS)]  # noqa: SIM118
        whole = (name for name in ends if name.endswith(".weight") and "lora_" not in name)
        return next((int(file.get_slice(name).get_shape()[0]) for name in whole), None)
