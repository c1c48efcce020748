"""Loads a model's weights, for training and for inference."""

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from codetune.errors import CodetuneError, UsageError, first_line
from codetune.models.files import ModelFiles
from codetune.models.quantization import compute_in, dequantized, require_bitsandbytes

# Formats that are unpacked as they load: gpt-oss has the first, and Ministral 3 the second.
UNPACKED: dict[str | None, Any] = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def auto_class(config: dict[str, Any]) -> Any:
    """Return the class that loads a model.

    transformers lists some models that wrap a text model, such as mistral3, only among those that also read images.
    """
    kind = config.get("model_type")
    is_wrapper = (
        kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    return AutoModelForImageTextToText if is_wrapper and "text_config" in config else AutoModelForCausalLM


def load_pretrained(files: ModelFiles, merge: bool = True, **options: Any) -> Any:
    """Load a model. `options` go to `from_pretrained`, and must include `dtype`.

    A LoRA adapter is merged into its base. Without `merge`, the base takes only the adapter's trained token rows.
    """
    if not files.base:
        return _load_whole(files, **options)
    from codetune.models.adapters import untie_for_merging, with_adapter, with_rows_of_adapter

    model = _load_whole(files.base, **options)
    if not merge:
        return with_rows_of_adapter(model, files)
    adapted = with_adapter(dequantized(model) if files.is_quantized else model, files)
    untie_for_merging(adapted)
    merged = adapted.merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_(True)


def _load_whole(files: ModelFiles, **options: Any) -> PreTrainedModel:
    """Load a model that is no adapter, and refuse one whose files lack some of its weights."""
    config = files.config
    if files.quantization in UNPACKED:
        if "quantization_config" in options:
            raise UsageError(
                f"{files.id} is stored in {files.quantization}, and is unpacked. Leave out --quantize."
            )
        # Without `dequantize`, on a GPU the weights would stay packed, be untrainable, and need a kernel from the Hub.
        options["quantization_config"] = UNPACKED[files.quantization](dequantize=True)
    if files.is_quantized:
        require_bitsandbytes()
    try:
        model_class = auto_class(config)
        model, report = model_class.from_pretrained(
            files.source,
            revision=files.revision,
            output_loading_info=True,
            use_kernels=False,  # Or on a GPU, code from the Hub would replace some layers once training starts.
            **options,
        )
    except (OSError, ValueError) as error:
        raise cannot_load(files.id, error) from error
    if missing := sorted(report["missing_keys"]):
        raise CodetuneError(
            f"{files.id} lacks {len(missing)} of its weights, such as {missing[0]}, which would be random. "
            "Pass a whole causal language model as --model."
        )
    dtype = options["dtype"]
    if dtype != "auto":
        if files.quantization in UNPACKED:  # It unpacks to bf16, whatever type was asked for.
            model = model.to(dtype)
        compute_in(model, dtype)
    return cast(PreTrainedModel, model)


def cannot_load(name: str, error: Exception) -> CodetuneError:
    if "trust_remote_code" in str(error):
        return CodetuneError(
            f"{name} runs code from its repository. If you trust it, pass it as --model with --trust-remote-code."
        )
    return CodetuneError(f"{name} cannot be loaded ({first_line(error)}). Check --model.")


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """Keep sdpa from cuDNN, which it prefers on Hopper and later, and which takes a second to plan each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def free_memory(card: int) -> int:
    """Return the bytes of a card that other programs leave, as `serve` may be running there."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(card)[0]


def has_native_bf16(gpu: bool) -> bool:
    """Tell whether the device computes in bf16. Without that, a CPU takes 4 to 20 times as long as in fp32."""
    if gpu:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def is_too_coarse_in_bf16(logits: torch.Tensor) -> bool:
    """Tell whether logits are so large that bf16 moves in steps of two nats or more. pythia-70m's are near 1,000."""
    return float(logits.float().abs().mean()) >= 256
