"""The whole of training, top to bottom, as each rank runs it."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import TrainingArguments
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config
from transformers.utils.logging import disable_progress_bar

from codetune.allocator import keep_freed_memory
from codetune.errors import CodetuneError
from codetune.files import ignore_in_git, locked
from codetune.models import runs
from codetune.models.runs import RunState
from codetune.progress import OnProgress
from codetune.shards.folder import local_files
from codetune.shards.reader import SplitReader
from codetune.shards.verify import check_totals, damaged_shards
from codetune.train import checkpoints, compat, dry_run
from codetune.train.arguments import check_trackers, extra_arguments, training_arguments
from codetune.train.checkpoints import Start
from codetune.train.data.inputs import Inputs
from codetune.train.data.streaming import StreamedReader
from codetune.train.data.windows import make_room
from codetune.train.distributed import zero
from codetune.train.distributed.hardware import Hardware
from codetune.train.distributed.shared_folder import require_shared
from codetune.train.distributed.signals import StoppedError, StopRequest
from codetune.train.export.final import export
from codetune.train.failures import explaining_failures
from codetune.train.model.build import can_load_in_parts, check_quantization, freeze_all_but_text, load_model
from codetune.train.pacing import Pace
from codetune.train.plan import TrainPlan
from codetune.train.resolve import announce, resolve
from codetune.train.settings import TrainResult, TrainSettings
from codetune.train.tracking import Tracking
from codetune.train.trainer import ShardTrainer
from codetune.train.upgrade import require_bos

log = logging.getLogger(__name__)


def run(settings: TrainSettings, inputs: Inputs, hardware: Hardware, on_progress: OnProgress) -> TrainResult:
    """Plan the run, check the shards, load the model, train it and export it. --dry-run ends after the plan."""
    start = checkpoints.find_start(settings)
    plan = resolve(settings, inputs, hardware, start.state if start else None)
    state = _first_state(plan, start)
    pace = Pace(settings.time, plan.steps)
    stale = checkpoints.in_the_way(settings, inputs.model.weights, start)
    # ZeRO saves the optimiser in one part for each rank, so another number of ranks needs a conversion.
    must_convert = start is not None and hardware.zero > 0 and start.state.devices != hardware.devices
    deepspeed = zero.deepspeed_config(plan, universal=must_convert) if hardware.uses_deepspeed else None
    check_quantization(settings, inputs, hardware.zero)
    check_trackers(settings.trackers)
    if not settings.gpu_memory:  # --gpu-memory plans for another machine.
        make_room(inputs.folders, plan.windows, settings.cache_bytes, may_evict=not settings.dry_run)
    announce(plan)
    if settings.dry_run:
        return _dry_run(plan)

    if deepspeed:
        zero.start_deepspeed(deepspeed, hardware.gpu)
    arguments = training_arguments(plan, deepspeed)
    _check_ranks(arguments, hardware)
    is_first = arguments.process_index == 0
    stop = StopRequest()
    keeps_cache = arguments.local_process_index == 0  # The first rank of each node.
    tracking = Tracking(plan, start.checkpoint if start else None)
    with ExitStack() as stack, stop.listening(), tracking.ending(), explaining_failures(plan):
        if is_first:
            stack.enter_context(locked(settings.out, runs.LOCK))
            ignore_in_git(settings.out, runs.ENTRIES)
            tracking.name_the_wandb_run()
        require_shared(settings.out)
        if keeps_cache:
            with stop.waiting():
                _fetch_and_verify(plan, on_progress)
            if not start:
                require_bos(inputs)
        model = _build_model(plan, arguments, start)
        if is_first and start and must_convert:
            zero.convert_to_universal(start.checkpoint)
        _wait_for_all()

        def clear_the_way() -> None:
            """Remove the earlier run, but only once every rank has sound shards and a model that runs."""
            _wait_for_all()
            if is_first:
                tracking.start(state.step)
                checkpoints.prepare_folder(settings.out, stale, start)

        if state.step >= plan.steps:  # The resumed run lacks only its export.
            clear_the_way()
        else:
            readers = [
                _reader(plan, number, keeps_cache, stop, state.step, stack)
                for number in range(len(inputs.folders))
            ]
            trainer = ShardTrainer(
                model,
                arguments,
                plan,
                readers,
                state,
                stop,
                pace,
                tracking,
                on_ready=clear_the_way,
                on_progress=stop.watching(on_progress),
            )
            trainer.train(resume_from_checkpoint=str(start.checkpoint) if start else None)
            plan = replace(plan, steps=state.steps)  # --time may have shortened it.
            tracking.plan = plan
        if state.step < plan.steps:  # The trainer, which advances `state`, was stopped early.
            # A launcher may kill all ranks once one ends, and the first has yet to seal the checkpoint.
            _wait_for_all()
            _raise_stop(stop, runs.checkpoint_of(settings.out, state.step))
        return _finish(plan, state, start, is_first)


def _raise_stop(stop: StopRequest, saved: Path) -> NoReturn:
    if stop.is_ctrl_c:
        raise KeyboardInterrupt
    if stop.failure:
        raise CodetuneError(f"{stop.failure} The run has saved {saved}, so carry on with --resume.")
    cause = "SIGTERM" if stop.is_set else "Another rank"
    raise StoppedError(f"{cause} stopped the run after saving {saved}. Carry on with --resume.")


def _dry_run(plan: TrainPlan) -> TrainResult:
    extra_arguments(plan.settings.trainer_arg)  # Only to refuse a wrong --trainer-arg.
    needs = dry_run.estimate(plan)
    return _result(
        plan,
        plan.tokens,
        seconds=needs.seconds,
        memory_per_device=needs.memory,
        disk=needs.disk,
        checkpoint_size=needs.checkpoint_size,
        offload_ram=needs.offload_ram,
        fits=needs.fits,
        ways_to_fit=needs.ways_to_fit,
    )


def _first_state(plan: TrainPlan, start: Start | None) -> RunState:
    """Return a fresh state, or the checkpoint's with this run's devices, length, choices and folders."""
    places = [folder.place.location for folder in plan.inputs.folders]
    state = RunState(plan.identity(), plan.hardware.devices, plan.steps, choices=plan.choices, folders=places)
    if start is None:
        return state
    checkpoints.check_same_run(start.checkpoint, before=start.state, now=state)
    log.info("Resuming from %s, at step %d of %d.", start.checkpoint, start.state.step, plan.steps)
    resumed = replace(
        start.state, devices=state.devices, steps=state.steps, choices=state.choices, folders=places
    )
    return resumed if start.state.steps == state.steps else replace(resumed, skipped_steps=0)


def _check_ranks(arguments: TrainingArguments, hardware: Hardware) -> None:
    if arguments.world_size != hardware.devices:
        raise CodetuneError(
            f"{hardware.devices} ranks were started, but the Trainer sees {arguments.world_size}. "
            "Check RANK, LOCAL_RANK, WORLD_SIZE and any ACCELERATE_* variables."
        )


def _fetch_and_verify(plan: TrainPlan, on_progress: OnProgress) -> None:
    """Fetch and check the shards that are needed from the start. A streamed shard is checked when it arrives."""
    for number, folder in enumerate(plan.inputs.folders):
        manifest = folder.manifest
        shards = manifest.shards
        if plan.is_streamed(number):
            shards = [*manifest.splits["validation"].shards, manifest.splits["train"].shards[0]]
        local_files(folder.place, manifest, (shard.path for shard in shards), on_progress)
        if problems := list(damaged_shards(folder.path, manifest, on_progress, shards).values()):
            more = f" {len(problems) - 1} more shards are wrong too." if len(problems) > 1 else ""
            raise CodetuneError(problems[0] + more)
        if not plan.is_streamed(number):  # A large folder's ledger alone takes gigabytes.
            check_totals(folder.place, manifest)


def _reader(
    plan: TrainPlan, number: int, keeps_cache: bool, stop: StopRequest, step: int, stack: ExitStack
) -> SplitReader:
    """Return the reader of folder `number`. If it streams, it starts fetching for `step`, and `stack` closes it."""
    folder = plan.inputs.folders[number]
    if not plan.is_streamed(number):
        return SplitReader(folder.path, folder.manifest, "train")
    reader = StreamedReader(folder, number, plan.order, plan.steps, keeps_cache, stop.waiting)
    stack.callback(reader.close)
    reader.start_step(step)
    return reader


def _build_model(plan: TrainPlan, arguments: Any, start: Start | None) -> Any:
    """Load the model for full training or with adapters. Under ZeRO-3 each rank loads only its part, if it can."""
    hardware = plan.hardware
    disable_progress_bar()
    if not hardware.gpu:
        keep_freed_memory()
    in_parts = hardware.zero == 3 and can_load_in_parts(plan.settings, plan.inputs)
    if not in_parts:
        unset_hf_deepspeed_config()  # While a ZeRO-3 config is set, transformers loads in parts.
    device = arguments.device if hardware.gpu and hardware.zero < 3 else None
    if plan.settings.lora_rank:
        model = _lora_model(plan, device, start, in_parts)
    else:
        model = _full_model(plan, device, start)
    if hardware.uses_deepspeed:
        set_hf_deepspeed_config(arguments.hf_deepspeed_config)
    return model


def _full_model(plan: TrainPlan, device: torch.device | None, start: Start | None) -> Any:
    """Load a model whose own weights are trained. They are updated in fp32, so small updates are not rounded away."""
    hardware = plan.hardware
    # ZeRO 1 and 2 cast the weights before they make their own fp32 copy, so loading in fp32 would gain nothing.
    dtype = hardware.dtype if hardware.zero in (1, 2) else torch.float32
    model = load_model(plan.settings, plan.inputs, dtype, device)
    if not start or start.state.identity["text_only"]:  # Runs of older releases train a vision tower too.
        freeze_all_but_text(model)
    if hardware.precision != "fp32" and not hardware.uses_deepspeed:  # DeepSpeed casts the whole model.
        compat.compute_experts_in(model, hardware.dtype)
    return model


def _lora_model(plan: TrainPlan, device: torch.device | None, start: Start | None, in_parts: bool) -> Any:
    """Load the base model in the run's precision, and add adapters. With `in_parts`, ZeRO-3 splits it on loading."""
    from codetune.train.model.lora import with_adapters

    model = load_model(plan.settings, plan.inputs, plan.hardware.dtype, device)
    unset_hf_deepspeed_config()  # Or peft would gather the embeddings in a way that needs CUDA.
    model = with_adapters(model, plan.settings, plan.inputs, start.checkpoint if start else None)
    if in_parts:  # DeepSpeed does not cast such a model, so the adapters are cast here.
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.to(plan.hardware.dtype)
    return model


def _finish(plan: TrainPlan, state: RunState, start: Start | None, is_first: bool) -> TrainResult:
    """Return the run's result. The first rank (`is_first`) also exports the last or the best checkpoint."""
    out = plan.settings.out
    step = state.best_step or state.step  # Only --keep-best sets a best step.
    evaluations = {line["step"]: line for line in runs.read_metrics(out) if "eval_loss" in line}
    evaluation = dict(evaluations.get(step, {}))
    before = evaluations.get(0, {}).get("eval_loss")
    if before is not None:
        evaluation["eval_loss_before"] = before
    if is_first:
        export(_checkpoint_to_export(out, step, start), plan, state, evaluation)
    if not evaluations:
        log.info("The shards have no validation rows, so nothing was evaluated.")
    after = evaluation.get("eval_loss")
    return _result(
        plan,
        state.tokens,
        final=out / runs.FINAL,
        eval_loss_before=before,
        eval_loss=after,
        helped=None if before is None or after is None else after <= before,
        eval_bits_per_byte=evaluation.get("eval_bits_per_byte"),
        best_step=state.best_step,
    )


def _checkpoint_to_export(out: Path, step: int, start: Start | None) -> Path:
    """Find a step's checkpoint. With --resume-from it may lie in the earlier run's folder, not in `out`."""
    places = [runs.checkpoint_of(out, step)]
    if start:
        is_resumed_step = start.state.step == step
        places.append(
            start.checkpoint if is_resumed_step else runs.checkpoint_of(start.checkpoint.parent, step)
        )
    for place in places:
        if checkpoints.intact_state(place, model_only=True):
            return place
    raise CodetuneError(
        f"{places[-1]} is gone or damaged, so final/ cannot be made of it. Carry on with --resume."
    )


def _result(plan: TrainPlan, tokens: int, **more: Any) -> TrainResult:
    return TrainResult(
        steps=plan.steps,
        tokens=tokens,
        global_batch=plan.order.global_batch,
        devices=plan.hardware.devices,
        learning_rate=plan.learning_rate,
        choices=plan.choices,
        **more,
    )


def _wait_for_all() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
