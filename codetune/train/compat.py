"""Every use of a private name of torch, transformers, peft or DeepSpeed. One that is gone raises an error."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers import Trainer

from codetune.errors import CodetuneError


def _required(owner: Any, name: str, library: str) -> Any:
    if not hasattr(owner, name):
        raise CodetuneError(
            f"This version of {library} has no {name}, which codetune needs. "
            "Install the version that codetune's constraints.txt names."
        )
    return getattr(owner, name)


# torch


def mark_dynamic(tensor: torch.Tensor) -> torch.Tensor:
    """Lets compiled code take any length of it, while all other sizes stay fixed."""
    _required(torch._dynamo, "maybe_mark_dynamic", "torch")(tensor, 0)
    return tensor


def eager_where_compiling_fails() -> AbstractContextManager[Any]:
    _required(torch._dynamo.config, "suppress_errors", "torch")
    context: AbstractContextManager[Any] = torch._dynamo.config.patch(suppress_errors=True)
    return context


# transformers


class HookedTrainer(Trainer):
    """Public names for the private methods of the Trainer that we override."""

    def __init__(self, **arguments: Any) -> None:
        for name in (
            "_maybe_log_save_evaluate",
            "_save_checkpoint",
            "_load_from_checkpoint",
            "loss_is_scaled_for_ga",
        ):
            _required(Trainer, name, "transformers")
        super().__init__(**arguments)

    def end_step(self, loss: torch.Tensor, grad_norm: Any, learning_rate: float) -> None:
        """Gets the figures while they are still on the device, and sets `self.control` for what follows."""
        raise NotImplementedError

    def save_checkpoint(self) -> None:
        super()._save_checkpoint(self.model_wrapped, None)

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log:
            self.control.should_log = False  # The Trainer would wait for the device once for each figure.
            self.end_step(tr_loss, grad_norm, kwargs["learning_rate"])
            tr_loss.zero_()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.save_checkpoint()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The Trainer would pass over weights that are saved under other names, such as Mixtral's experts."""
        own: Any = self.model
        if hasattr(own, "peft_config"):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            saved = type(own).from_pretrained(resume_from_checkpoint, dtype=own.dtype, use_kernels=False)
            own.load_state_dict(saved.state_dict())


def use_one_gpu(arguments: Any) -> None:
    """With several GPUs in sight, the Trainer would wrap a lone process's model in DataParallel."""
    if _required(arguments, "_n_gpu", "transformers") > 1:
        arguments._n_gpu = 1


def attention_of(model: Any) -> str:
    return str(_required(model.config, "_attn_implementation", "transformers"))


def needs_no_dense_mask(model: Any) -> bool:
    """Models that take flash attention are those whose masks say no more than "causal" and "sliding window"."""
    names = ("_supports_flash_attn", "_supports_attention_backend")
    return all(_required(model, name, "transformers") for name in names)


def takes_flash_package(model: Any, name: str) -> bool:
    """If not, transformers would fetch a kernel from the Hub in its place."""
    return name in (_required(model, "_compatible_flash_implementations", "transformers") or [name])


# peft


def trainable_token_layers(model: Any) -> list[Any]:
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    return [module for module in model.modules() if isinstance(module, TrainableTokensLayer)]


def trainable_token_ids(model: Any) -> list[int]:
    layers = trainable_token_layers(model)
    return list(_required(layers[0], "token_indices", "peft")["default"]) if layers else []


def trainable_token_rows(model: Any) -> list[Any]:
    """The matrices in which peft keeps the rows that it trains. Tied layers share one."""
    layers = trainable_token_layers(model)
    if not layers:
        _required(None, "TrainableTokensLayer in the model", "peft")
    return list(
        dict.fromkeys(_required(layer, "trainable_tokens_delta", "peft")["default"] for layer in layers)
    )


def write_rows_in_place(layer: Any) -> None:
    """peft copies the whole matrix to put the trained rows in, and their ids from a list, which waits for the device.

    The frozen matrix's own rows there are never read, so they are overwritten instead.
    """
    _required(layer, "get_merged_weights", "peft")
    ids = _required(layer, "token_indices", "peft")["default"]
    on_device = functools.cache(lambda device: torch.tensor(ids, device=device))

    def parts() -> tuple[Any, Any, Any]:
        weight, rows = layer.base_layer.weight, layer.trainable_tokens_delta["default"]
        weight.data.index_copy_(0, on_device(weight.device), rows.detach().to(weight))
        return weight, on_device(weight.device), rows

    layer.weight_ids_and_rows = parts
    layer.get_merged_weights = lambda active_adapters: _WithRows.apply(*parts())  # type: ignore[no-untyped-call]


class _WithRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        context.ids = ids
        return weight.data

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        return None, None, gradient.index_select(0, context.ids)


# DeepSpeed


def full_shape(parameter: Any) -> torch.Size:
    """ZeRO-3 leaves a parameter empty between its uses."""
    return torch.Size(
        _required(parameter, "ds_shape", "DeepSpeed") if is_partitioned(parameter) else parameter.shape
    )


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def fp32_fragment(parameter: Any) -> tuple[torch.Tensor, int]:
    """Under ZeRO 1 and 2: this rank's stretch of the parameter's flat fp32 weights, and where it starts."""
    if mapping := _required(parameter, "_hp_mapping", "DeepSpeed"):
        return mapping.get_hp_fragment(), mapping.lp_fragment_address.start
    return torch.empty(0), 0


def skip_shared_memory_build() -> None:
    """Saves a minute of compiling on CPUs."""
    import deepspeed

    _required(deepspeed.ops, "__compatible_ops__", "DeepSpeed")["deepspeed_shm_comm"] = False
