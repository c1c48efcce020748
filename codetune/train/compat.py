"""Every patch to torch, transformers, peft or DeepSpeed in training, and every use of a private name of theirs.

A name that is gone raises an error, and so does a patch that does not have its effect.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from transformers import Trainer

from codetune.errors import CodetuneError
from codetune.models.peft_compat import trainable_token_layers


def _unsupported(library: str, fault: str) -> CodetuneError:
    return CodetuneError(
        f"This version of {library} {fault}. Install the version that codetune's constraints.txt names."
    )


def _required(owner: Any, name: str, library: str) -> Any:
    if not hasattr(owner, name):
        raise _unsupported(library, f"has no {name}, which codetune needs")
    return getattr(owner, name)


# torch


def mark_dynamic(tensor: torch.Tensor) -> torch.Tensor:
    """Let compiled code take any length of this tensor, while all other sizes stay fixed."""
    _required(torch._dynamo, "maybe_mark_dynamic", "torch")(tensor, 0)
    return tensor


def eager_where_compiling_fails() -> AbstractContextManager[Any]:
    _required(torch._dynamo.config, "suppress_errors", "torch")
    context: AbstractContextManager[Any] = torch._dynamo.config.patch(suppress_errors=True)
    return context


@contextmanager
def replaced_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Turn off autocast's cache, which holds the cast weights to the end of a pass although each is used once."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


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
        """Take a step's figures while they are still on the device, and set `self.control` for what follows."""
        raise NotImplementedError

    def change_accumulation(self, batches: int) -> None:
        """Set the batches in a step, before the first one. The Trainer tells DeepSpeed which batch ends a step."""
        self.args.gradient_accumulation_steps = batches

    def check_accumulation(self, batches_asked_for: int) -> None:
        if batches_asked_for != self.args.gradient_accumulation_steps:
            raise _unsupported("transformers", "ignores the batch size that was found to fit")

    @contextmanager
    def only_adding_to_gradient(self, model: Any) -> Iterator[None]:
        """Let backward passes in this block only accumulate gradients, even in the batch that ends a step."""
        accelerator = self.accelerator
        ends_step = accelerator.sync_gradients
        steps_before = model.global_steps if self.is_deepspeed_enabled else None
        accelerator.sync_gradients = False
        with nullcontext() if self.is_deepspeed_enabled else accelerator.no_sync(model):
            yield
        accelerator.sync_gradients = ends_step
        if self.is_deepspeed_enabled and model.global_steps != steps_before:
            raise _unsupported("accelerate", "takes a step in the middle of a batch")

    def follow_present_schedule(self, furthest: int, steps_to_skip: int = 0) -> None:
        """Put the schedule at step `min(its step, furthest) + steps_to_skip`, and compute the learning rate there.

        A resumed run needs this, since its checkpoint has the earlier schedule's rate, which is 0 at the end.
        """
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            scheduler.last_epoch = min(scheduler.last_epoch, furthest) + steps_to_skip - 1
            scheduler.step()  # Adds the 1 back, and computes the rate.

    def save_checkpoint(self) -> None:
        super()._save_checkpoint(self.model_wrapped, trial=None)

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        """Call `end_step` in place of the Trainer's logging, which is due at every step."""
        if self.control.should_log:
            self.control.should_log = False  # The Trainer would wait for the device once for each figure.
            self.end_step(tr_loss, grad_norm, kwargs["learning_rate"])
            tr_loss.zero_()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.save_checkpoint()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Load a full model through `from_pretrained`, since the Trainer would skip renamed weights such as experts."""
        current: Any = self.model
        if hasattr(current, "peft_config"):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            saved = type(current).from_pretrained(
                resume_from_checkpoint, dtype=current.dtype, use_kernels=False
            )
            current.load_state_dict(saved.state_dict())


def use_one_gpu(arguments: Any) -> None:
    """Keep the Trainer from wrapping a lone process's model in DataParallel when several GPUs are in sight."""
    if _required(arguments, "_n_gpu", "transformers") > 1:
        arguments._n_gpu = 1


def attention_of(model: Any) -> str:
    return str(_required(model.config, "_attn_implementation", "transformers"))


def needs_no_dense_mask(model: Any) -> bool:
    """Tell whether a model's mask says no more than "causal" and "sliding window", as those with flash attention do."""
    names = ("_supports_flash_attn", "_supports_attention_backend")
    return all(_required(model, name, "transformers") for name in names)


def takes_flash_package(model: Any, name: str) -> bool:
    """Tell whether a model accepts the flash attention `name`. If not, transformers would fetch one from the Hub."""
    return name in (_required(model, "_compatible_flash_implementations", "transformers") or [name])


def compute_experts_in(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Make layers of stacked experts cast their weights to `dtype`, since autocast skips the grouped matrix product."""
    for module in model.modules():
        if hasattr(module, "num_experts") and any(p.dim() == 3 for p in module.parameters(recurse=False)):
            module.forward = functools.partial(_forward_in, module, dtype)


def _forward_in(module: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(_WithCastWeights(module, dtype), *args, **kwargs)


class _WithCastWeights:
    """Stands in for a module, as `self` in its forward, with copies of its weights in `dtype`."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        self._module = module
        for name, weight in module.named_parameters(recurse=False):
            setattr(self, name, weight.to(dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


# peft


def save_embeddings_whole(adapted: Any, is_needed: bool) -> None:
    """Make peft save the whole embeddings only if `is_needed`. By default it does so whenever they have grown."""
    adapted.save_pretrained = functools.partial(adapted.save_pretrained, save_embedding_layers=is_needed)


def keep_input_type(layer: Any) -> None:
    """Stop peft from casting a layer's input to fp32, which autocast would undo while keeping a second copy."""
    _required(layer, "cast_input_dtype_enabled", "peft")
    layer.cast_input_dtype_enabled = False


def set_dropout(layer: Any, rate: float) -> None:
    """Set one adapter's dropout. peft's own setting is for all layers or none, and it refuses stacked experts."""
    dropouts = _required(layer, "lora_dropout", "peft")
    if "default" not in dropouts:
        raise _unsupported("peft", "keeps an adapter's dropout elsewhere")
    dropouts["default"] = torch.nn.Dropout(rate)


def trainable_token_ids(model: Any) -> list[int]:
    layers = trainable_token_layers(model)
    return list(_required(layers[0], "token_indices", "peft")["default"]) if layers else []


def trainable_token_rows(model: Any) -> list[Any]:
    """Return the matrices in which peft keeps the rows that it trains. Tied layers share one."""
    layers = trainable_token_layers(model)
    if not layers:
        raise _unsupported("peft", "has no TrainableTokensLayer in the model, which codetune needs")
    matrices = (_required(layer, "trainable_tokens_delta", "peft")["default"] for layer in layers)
    return list(dict.fromkeys(matrices))


def write_rows_in_place(layer: Any) -> None:
    """Patch a peft layer that trains a few rows of a frozen embedding matrix, so that it overwrites them in place.

    In each pass peft would copy the whole matrix, and wait for the device to receive the rows' ids. The layer also
    gains the method `weight_ids_and_rows`, which the fused loss calls.
    """
    _required(layer, "get_merged_weights", "peft")
    ids = _required(layer, "token_indices", "peft")["default"]
    on_device = functools.cache(lambda device: torch.tensor(ids, device=device))

    def write_rows() -> tuple[Any, Any, Any]:
        weight = layer.base_layer.weight
        rows = layer.trainable_tokens_delta["default"]
        weight.data.index_copy_(0, on_device(weight.device), rows.detach().to(weight))
        return weight, on_device(weight.device), rows

    layer.weight_ids_and_rows = write_rows
    layer.get_merged_weights = lambda active_adapters: _WithRows.apply(*write_rows())  # type: ignore[no-untyped-call]


class _WithRows(torch.autograd.Function):
    """Returns `weight`, which already holds `rows` at `ids`, and passes the gradient at `ids` back to `rows`."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        context.ids = ids
        return weight.data

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        return None, None, gradient.index_select(0, context.ids)


# DeepSpeed


def full_shape(parameter: Any) -> torch.Size:
    """Return a parameter's real shape, since ZeRO-3 leaves it empty between its uses."""
    return torch.Size(
        _required(parameter, "ds_shape", "DeepSpeed") if is_partitioned(parameter) else parameter.shape
    )


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def fp32_fragment(parameter: Any) -> tuple[torch.Tensor, int]:
    """Return this rank's stretch of a parameter's flat fp32 weights under ZeRO 1 and 2, and where it starts."""
    if mapping := _required(parameter, "_hp_mapping", "DeepSpeed"):
        return mapping.get_hp_fragment(), mapping.lp_fragment_address.start
    return torch.empty(0), 0


def repair_after_loading(engine: Any, decays: list[float]) -> None:
    """Mend the optimiser's state, which DeepSpeed does not restore whole. `decays` has each group's weight decay."""
    optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
    for group in optimizer.param_groups:
        group.setdefault("bias_correction", True)  # CPU Adam needs it, and torch's AdamW did not save it.
    if not engine.load_universal_checkpoint():
        return
    # A universal checkpoint leaves all groups with one shared Adam step and with the first group's weight decay.
    for state in optimizer.state.values():
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].clone()
    for group, decay in zip(optimizer.param_groups, decays, strict=True):
        group["weight_decay"] = decay


def skip_shared_memory_build() -> None:
    """Keep DeepSpeed from spending a minute on compiling an operator for CPUs that is not needed."""
    import deepspeed

    _required(deepspeed.ops, "__compatible_ops__", "DeepSpeed")["deepspeed_shm_comm"] = False
