"""Tries the real model before step 1, and takes the fastest attention, loss and compilation that prove right on it.

The reference is the model's own attention and loss, uncompiled. A mistake in a faster way costs only its speed.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from codetune.errors import CodetuneError, first_line
from codetune.models.loading import is_too_coarse_in_bf16
from codetune.train import compat
from codetune.train.plan import TrainPlan
from codetune.train.step import attention, compile
from codetune.train.step.attention import AttentionBackend
from codetune.train.step.device import of_all_ranks
from codetune.train.step.fitting import fit
from codetune.train.step.loss import FusedLoss, LogitTransform, linear_head
from codetune.train.step.objective import Objective
from codetune.train.step.trials import Trials

log = logging.getLogger(__name__)


def choose_objective(
    wrapped: Any, model: Any, plan: TrainPlan, device: torch.device, stack: ExitStack
) -> tuple[Objective, TrainPlan]:
    """Return the fastest sound objective, and the plan, with its batch size fitted to the GPU if that was left open.

    `wrapped` is `model` inside DeepSpeed or DDP. The layers stay compiled until `stack` closes.
    """
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        trials = Trials(wrapped, model, plan, device)
        _refuse_unusable_logits(trials)
        objective = _choose_attention(trials)
        objective = _choose_loss(trials, objective)
        if plan.fits_itself:
            trials.plan = plan = fit(trials, objective)
            if objective.unpack_to:  # This limit was derived from the old batch size.
                objective = replace(objective, unpack_to=plan.batch_size * plan.inputs.seq_length)
        return _choose_compiling(trials, objective, stack), plan


def _objection(trials: Trials, check: Callable[[], str | None], memory_too: bool = False) -> str | None:
    """Return what `check` finds wrong on any rank, since all must take the same way under ZeRO-3.

    An error is an objection too, but running out of memory is raised unless `memory_too` is set.
    """
    try:
        reason = check()
    except Exception as error:  # Kernels and compilers raise errors of every kind.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) and not memory_too:
            raise
        log.debug("The probe failed.", exc_info=True)
        reason = f"it failed with {type(error).__name__}: {first_line(error):.200}"
    on_any_rank = of_all_ranks(trials.device, reason is not None).any()
    return reason or ("it failed on another rank" if on_any_rank else None)


def _refuse_unusable_logits(trials: Trials) -> None:
    plan = trials.plan
    if not torch.isfinite(trials.logits).all():
        raise CodetuneError(
            "The model gives non-finite logits before any training. Check --model and --precision."
        )
    if plan.hardware.precision == "bf16" and is_too_coarse_in_bf16(trials.logits):
        raise CodetuneError(
            f"The logits of {plan.inputs.model.id} are so large that bf16 would round them to noise. "
            "Pass --precision fp32, or on a GPU fp16."
        )


def _first_sound_backend(trials: Trials) -> tuple[AttentionBackend, dict[str, list[str]]]:
    """Return the first back end that passes every check, or else the model's own, and the rejected names by reason."""
    hardware = trials.plan.hardware
    missing = {backend: backend.why_unavailable(trials.model, hardware) for backend in attention.BACKENDS}
    survey = _survey(trials)

    def check(backend: AttentionBackend) -> str | None:
        if reason := missing[backend]:
            return reason
        if survey is None:
            return "the model needs a dense mask"
        if lacking := sorted(survey.features.difference(backend.features)):
            return f"the model's attention has {attention.FEATURES[lacking[0]]}"
        if survey.windows != {None} and not trials.keeps_to_window(backend):
            return "its sliding window is not sdpa's"
        return trials.leak(backend) or trials.difference(Objective(backend, None, trials.device))

    passed_over: dict[str, list[str]] = defaultdict(list)
    for backend in attention.BACKENDS:
        if not (reason := _objection(trials, lambda: check(backend))):  # noqa: B023 - it is called at once.
            return backend, passed_over
        passed_over[reason].append(backend.name)
    return trials.own, passed_over


def _choose_attention(trials: Trials) -> Objective:
    """Switch the model to the fastest sound back end, and log the choice."""
    chosen, passed_over = _first_sound_backend(trials)
    must_unpack = chosen is trials.own and _must_unpack(trials)
    trials.model.set_attn_implementation(chosen.name)
    if must_unpack:
        log.info("Attention: %s, with each piece as its own sequence.", chosen.name)
        tokens = trials.plan.batch_size * trials.plan.inputs.seq_length
        return Objective(chosen, None, trials.device, unpack_to=tokens)
    reasons = "".join(f" Not {', '.join(names)}: {reason}." for reason, names in passed_over.items())
    log.info("Attention: %s%s.%s", chosen.name, " with a dense mask" if chosen is trials.own else "", reasons)
    return Objective(chosen, None, trials.device)


@torch.no_grad()
def _survey(trials: Trials) -> attention.Survey | None:
    """Return the features and windows that the layers ask of their attention, or None if they need a dense mask."""
    model = trials.model
    config = model.config.get_text_config()
    if not compat.needs_no_dense_mask(model):
        return None
    inputs = attention.SURVEY.inputs(trials.batch, trials.device)[0]
    try:
        trials.using(attention.SURVEY, training=True)(**inputs)  # Layers name their dropout only in training.
    except (attention.PiecesLostError, TypeError, ValueError):
        return None
    survey: attention.Survey = inputs["survey"]
    # A window that is in the config, but that no layer passed to its attention, is applied only through the mask.
    reach = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    layer_types = getattr(config, "layer_types", None) or []
    is_limited = set(layer_types) != {"full_attention"}
    if is_limited and reach and reach < trials.plan.inputs.seq_length and reach not in survey.windows:
        return None
    return survey


def _must_unpack(trials: Trials) -> bool:
    """Tell whether packed documents need rows of their own, as they do if recurrent layers carry state along a row.

    The probe's batch is joined or unpacked here, so that later trials see the layout that the run will have.
    """
    plan = trials.plan
    is_one_to_a_row = all(folder.manifest.settings.get("packing") == "none" for folder in plan.inputs.folders)
    if plan.settings.cross_document_attention or is_one_to_a_row:
        trials.join_pieces()
        return False
    if _objection(trials, lambda: trials.leak(trials.own)) is None:
        return False
    trials.batch = trials.batch.unpacked(len(trials.batch.tokens))[0]
    return True


def _choose_loss(trials: Trials, objective: Objective) -> Objective:
    """Return the objective with the fused loss if that agrees with the model's own, and otherwise unchanged."""
    model = trials.model
    head = linear_head(model)
    fused = objective

    def check() -> str | None:
        nonlocal fused
        if head is None:
            return "the head is more than a matrix"
        if not (transform := _logit_transform(trials, objective.attention, head)):
            return "the model does more to its logits than scale and cap them"
        router_weight = 0.0
        if compile.has_router_loss(model):
            router_weight = model.config.get_text_config().router_aux_loss_coef
        fused = replace(objective, fused_loss=FusedLoss(model, head, transform, router_weight))
        return trials.difference(fused)

    if reason := _objection(trials, check):
        log.info("Loss: the model's own loss, which takes more memory. Not fused: %s.", reason)
        return objective
    log.info("Loss: fused with the head.")
    return fused


@torch.no_grad()
def _logit_transform(trials: Trials, backend: AttentionBackend, head: Any) -> LogitTransform | None:
    """Measure how the model scales and caps its logits, since each family's config has its own names for that.

    The head is made to return known values. None means that no scale and cap explain what the model makes of them.
    """
    tiny = 2.0**-12  # No cap bends it, so it shows the scale.
    huge = 2.0**40  # Any cap flattens it, so it shows the cap.
    in_between = [sign * 3.0**power for power in range(9) for sign in (1, -1)]
    given = torch.tensor([[[tiny, huge, *in_between]]])
    with compat.replaced_forward(head, lambda hidden: given.to(trials.device, copy=True)):
        found = trials.using(backend)(**backend.inputs(trials.batch, trials.device)[0]).logits.float().cpu()
    scale = float(found[0, 0, 0] / given[0, 0, 0])
    largest = float(found[0, 0, 1])
    is_capped = largest < scale * (huge / 2)
    is_unscaled = abs(scale - 1) < 1e-6
    transform = LogitTransform(scale=1.0 if is_unscaled else scale, cap=largest if is_capped else None)
    explains_all = found.shape == given.shape and found.allclose(transform(given)[0], rtol=1e-5)
    return transform if explains_all else None


def _choose_compiling(trials: Trials, objective: Objective, stack: ExitStack) -> Objective:
    """Compile the layers if that is worth it and they prove right. They then stay compiled until `stack` closes."""
    model = trials.model
    plan = trials.plan
    reason = compile.why_not_compile(model, plan)
    if not reason and objective.unpack_to and not plan.settings.compile:
        reason = "its batches have no one shape"
    if reason:
        log.info("Not compiled: %s.", reason)
        return objective
    if not compile.layers_of(model):
        raise CodetuneError("--compile finds no layers that it knows in this model. Leave it out.")
    log.info("Compiling the layers, which may take a minute or two. --no-compile skips this.")
    shape = None if objective.unpack_to else compile.fixed_shape(model, plan)
    fused = objective.fused_loss
    if fused:
        fused = replace(fused, compiled_for=plan.batch_size * plan.inputs.seq_length)
    compiled = replace(objective, is_compiled=True, shape=shape, fused_loss=fused)
    with ExitStack() as attempt:

        def check() -> str | None:
            attempt.enter_context(compile.compiled_layers(model, dynamic=shape is None))
            return trials.difference(compiled) or trials.difference_in_evaluation(compiled)

        if reason := _objection(trials, check, memory_too=plan.hardware.zero < 3):
            log.warning("The compiled model is passed over, and the run goes on eagerly: %s.", reason)
            return objective
        attempt.enter_context(compile.after_the_probe(dynamic=shape is None))
        stack.push(attempt.pop_all())
    log.info("Compiled for %s.", f"batches of {shape[0]} x {shape[1]:,} tokens" if shape else "any shape")
    return compiled
