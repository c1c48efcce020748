"""Loads a model for inference in the best precision that the cards hold, so that it runs where it was trained."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from codetune.errors import CodetuneError
from codetune.inference.half_weights import halve_weights
from codetune.models.files import ModelFiles, find_model
from codetune.models.loading import (
    auto_class,
    cannot_load,
    free_memory,
    has_native_bf16,
    is_too_coarse_in_bf16,
    load_pretrained,
    without_cudnn_attention,
)
from codetune.models.quantization import nf4, require_bitsandbytes

log = logging.getLogger(__name__)

_FEWEST_WEIGHTS_FOR_16_BITS = 50_000_000  # On a CPU, a smaller model gains no time from them.
_SHARE_FOR_WEIGHTS = 0.85  # Of a card's free memory. The rest is for the cache and the logits.


@contextmanager
def running(name: str) -> Iterator[None]:
    """Run the model called `name` without cuDNN's attention, and turn a lack of GPU memory into advice."""
    try:
        with without_cudnn_attention():
            yield
    except torch.OutOfMemoryError as error:
        raise CodetuneError(
            f"The GPU is out of memory for {name}. Try a smaller --batch-size or a shorter prompt, stop other "
            "programs on the card, or set CUDA_VISIBLE_DEVICES to an empty value to use the CPU."
        ) from error


def load_for_inference(
    files: ModelFiles, trust_remote_code: bool, sample: list[int], in_four_bits: bool = False
) -> Any:
    """Load a model. On a GPU, take the first half precision with sound logits for the ids of `sample`, or fp32."""
    disable_progress_bar()
    if not has_cards():
        return _load_on_the_cpu(files, trust_remote_code, sample)
    halves = [torch.bfloat16, torch.float16] if has_native_bf16(gpu=True) else [torch.float16]
    with running(files.id):
        for dtype in halves:
            model = _load_on_cards(files, dtype, trust_remote_code, in_four_bits)
            if _is_sound(model, dtype, sample):
                return model
            del model
        return _load_on_cards(files, torch.float32, trust_remote_code, in_four_bits)


def has_cards() -> bool:
    return torch.cuda.is_available()


def needs_four_bits(files: ModelFiles, trust_remote_code: bool) -> bool:
    """Tell whether a model is too large for the cards in half precision."""
    if not has_cards():
        return False
    size = count_parameters(files, trust_remote_code) * torch.bfloat16.itemsize
    return size > sum(_rooms_for(size))


def _load_on_the_cpu(files: ModelFiles, trust_remote_code: bool, sample: list[int]) -> Any:
    """Load a large model in bf16 if the CPU computes in it, which reads a prompt three times as fast.

    Otherwise compute in fp32, with a large model's linear layers stored in fp16 where that is possible.
    """
    is_large = count_parameters(files, trust_remote_code) >= _FEWEST_WEIGHTS_FOR_16_BITS
    if is_large:
        # Without this, transformers copies the cache for every head, which only CUDA needs. It takes a third of a pass.
        os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
    if is_large and has_native_bf16(gpu=False):
        model = load_pretrained(files, dtype=torch.bfloat16, trust_remote_code=trust_remote_code).eval()
        if _is_sound(model, torch.bfloat16, sample):
            return model
        del model
    model = load_pretrained(files, dtype=torch.float32, trust_remote_code=trust_remote_code).eval()
    if is_large and not trust_remote_code:
        halve_weights(model)
    return model


@torch.no_grad()
def _is_sound(model: Any, dtype: torch.dtype, sample: list[int]) -> bool:
    logits = model(torch.tensor([sample], device=model.device)).logits
    if dtype == torch.bfloat16 and is_too_coarse_in_bf16(logits):
        return False
    return bool(logits.isfinite().all())


def _load_on_cards(files: ModelFiles, dtype: torch.dtype, trust_remote_code: bool, in_four_bits: bool) -> Any:
    """Load a model on the first card if that is enough, or else across all cards, or else in 4 bits."""
    size = count_parameters(files, trust_remote_code) * dtype.itemsize
    rooms = _rooms_for(size)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    options["device_map"] = "auto" if len(rooms) > 1 else {"": 0}
    if size <= sum(rooms) and not in_four_bits:
        return load_pretrained(files, **options).eval()

    if not in_four_bits:
        log.warning("%s is too large for the GPU in %d bits, and runs in 4.", files.id, 8 * dtype.itemsize)
    return _load_in_four_bits(files, options)


def _load_in_four_bits(files: ModelFiles, options: dict[str, Any]) -> Any:
    """Load a model in 4 bits. If its folder also holds the adapter that was merged into it, load base and adapter.

    Rounding the merged weights would round away much of what the adapter has learned.
    """
    require_bitsandbytes()
    if (files.folder / "adapter").is_dir():
        with suppress(CodetuneError):  # The adapter's base is out of reach.
            files = find_model(str(files.folder / "adapter"))
    if not files.quantization:
        options["quantization_config"] = nf4(options["dtype"])
    model = load_pretrained(files.base or files, **options)
    if files.base:
        from codetune.models.adapters import with_adapter

        model = with_adapter(model, files).get_base_model()
    return model.eval()


def _rooms_for(size: int) -> list[float]:
    """Return the bytes that weights may take on the first card, and on the others if that is not enough."""
    gc.collect()  # A model that was scored before this one may still hold the card.
    rooms = [_SHARE_FOR_WEIGHTS * free_memory(0)]
    if size > rooms[0]:
        # Asking a card opens a context on it, so the others are left alone until they are needed.
        rooms += [_SHARE_FOR_WEIGHTS * free_memory(card) for card in range(1, torch.cuda.device_count())]
    return rooms


def count_parameters(files: ModelFiles, trust_remote_code: bool) -> int:
    """Count a model's weights from its config, without loading them. An adapter counts as its base."""
    base = files.base or files
    try:
        config = AutoConfig.from_pretrained(
            base.source, revision=base.revision, trust_remote_code=trust_remote_code
        )
        with torch.device("meta"):
            model = auto_class(base.config).from_config(config, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise cannot_load(files.id, error) from error
    return sum(weight.numel() for weight in model.parameters())
