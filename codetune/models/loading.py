"""Loads a model's weights, for training and for inference."""

from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils.quantization_config import Mxfp4Config

from codetune.errors import CodetuneError, first_line
from codetune.files import read_json
from codetune.models.files import ModelFiles


def auto_class(config: dict[str, Any]) -> Any:
    """Some models that wrap a text model, such as mistral3, count only as models for pictures and text."""
    kind = config.get("model_type")
    is_wrapper = (
        kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    return AutoModelForImageTextToText if is_wrapper and "text_config" in config else AutoModelForCausalLM


def load_pretrained(files: ModelFiles, **options: Any) -> PreTrainedModel:
    config = read_json(files.folder / "config.json")
    if (config.get("quantization_config") or {}).get("quant_method") == "mxfp4":
        # gpt-oss. On a GPU it would stay packed, which cannot be trained, and run a kernel from the Hub.
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    try:
        loaded: Any = auto_class(
            config
        ).from_pretrained(
            files.id,
            revision=files.revision,
            output_loading_info=True,
            use_kernels=False,  # Or on a GPU, code from the Hub would replace some layers once training starts.
            **options,
        )
    except (OSError, ValueError) as error:
        raise cannot_load(files.id, error) from error
    if missing := sorted(loaded[1]["missing_keys"]):
        raise CodetuneError(
            f"{files.id} lacks {len(missing)} of its weights, such as {missing[0]}, which would be random. "
            "Pass a whole causal language model as --model."
        )
    model = (
        loaded[0].to(options["dtype"]) if "quantization_config" in options else loaded[0]
    )  # It unpacks to bf16.
    return cast(PreTrainedModel, model)


def cannot_load(name: str, error: Exception) -> CodetuneError:
    if "trust_remote_code" in str(error):
        return CodetuneError(
            f"{name} runs code from its repository. If you trust it, pass it as --model with --trust-remote-code."
        )
    return CodetuneError(f"{name} cannot be loaded ({first_line(error)}). Check --model.")


def has_native_bf16(gpu: bool) -> bool:
    """Without it a CPU takes 4 to 20 times as long in bf16 as in fp32."""
    if gpu:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def is_too_coarse_in_bf16(logits: torch.Tensor) -> bool:
    """From 256 up, bf16 moves in steps of two nats or more. pythia-70m's logits are near 1,000."""
    return float(logits.float().abs().mean()) >= 256
