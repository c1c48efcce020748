"""When compiling repays its wait, and compiling the model layer by layer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import GradientCheckpointingLayer

from codetune.train import compat
from codetune.train.model.build import text_modules
from codetune.train.model.flops import Flops, expected_speed
from codetune.train.plan import TrainPlan

# Estimates, not measurements: compiling takes about a minute and saves about a fifth, and launching a layer's kernels,
# forward and backward, takes a millisecond and a half.
_SECONDS_TO_REPAY = 300
_SECONDS_TO_LAUNCH_A_LAYER = 0.0015
_LEAST_FILL = 0.8  # In emptier rows, the padding would cost more than one fixed shape saves.


def layers_of(model: Any) -> list[torch.nn.Module]:
    decoder = (text_modules(model) or [model])[0]
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]


def has_router_loss(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def fixed_shape(model: Any, plan: TrainPlan) -> tuple[int, int] | None:
    """Return the rows and length to pad every batch to, or None if padding is too dear or would skew a router loss."""
    tokens_per_row = sum(plan.tokens_per_epoch) / sum(plan.order.draws)
    fill = tokens_per_row / plan.inputs.seq_length
    if fill < _LEAST_FILL or has_router_loss(model):
        return None
    return plan.batch_size, plan.inputs.seq_length


def why_not_compile(model: Any, plan: TrainPlan) -> str | None:
    settings = plan.settings
    hardware = plan.hardware
    if settings.compile is not None:
        return None if settings.compile else "--no-compile"
    if not hardware.card:
        return "on a CPU it gains little"
    if hardware.zero == 3:
        return "ZeRO-3's hooks would cut each layer into parts"
    if not layers_of(model):
        return "the model has no layers that codetune knows"
    if not fixed_shape(model, plan):
        if has_router_loss(model):
            return "padding would count in the router's loss"
        return "the rows are far from full"
    # The run takes as many seconds as the slower of these: the card's arithmetic, or the launching of its kernels.
    computing = Flops.of(model).per_token * plan.tokens / expected_speed(hardware)
    launching = plan.steps * plan.accumulation * len(layers_of(model)) * _SECONDS_TO_LAUNCH_A_LAYER
    return "the run is too short to repay it" if max(computing, launching) < _SECONDS_TO_REPAY else None


@contextmanager
def compiled_layers(model: Any, dynamic: bool) -> Iterator[None]:
    """Compile the layers inside this context. They share one compilation, and the checkpoint's names do not change."""
    torch.compiler.reset()  # An earlier run in this process may have used up torch's allowance of compilations.
    for layer in layers_of(model):
        layer.forward = torch.compile(layer.forward, dynamic=dynamic)
    try:
        # With frozen embeddings only the first layer's input would need no gradient, and it would compile apart.
        with model.get_input_embeddings().register_forward_hook(_needing_gradient):
            yield
    finally:
        for layer in layers_of(model):
            del layer.forward


def _needing_gradient(module: Any, arguments: Any, output: torch.Tensor) -> torch.Tensor:
    """Make embeddings need a gradient. They are copied for models that scale them in place, which a leaf forbids."""
    return output.requires_grad_().clone() if torch.is_grad_enabled() and not output.requires_grad else output


def after_the_probe(dynamic: bool) -> AbstractContextManager[Any]:
    """Return the context in which to train. It runs eagerly what fails to compile, or with one shape, anything new."""
    if dynamic:
        return compat.eager_where_compiling_fails()
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("eager_on_recompile")
    return stance
