"""The Hugging Face Trainer, with our batches, our loss, and checkpoints that are known to be whole."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from codetune.errors import CodetuneError
from codetune.models import runs
from codetune.models.runs import RunState
from codetune.progress import OnProgress, Progress
from codetune.shards.reader import SplitReader
from codetune.shards.scored_rows import ScoredRows
from codetune.train import checkpoints, compat
from codetune.train.data.batches import Loader
from codetune.train.data.inputs import Folder
from codetune.train.data.streaming import StreamedReader
from codetune.train.distributed import zero
from codetune.train.distributed.signals import StoppedError, StopRequest
from codetune.train.export.check import sample_batch, token_losses
from codetune.train.export.final import write_companions
from codetune.train.metrics import StepTotals, ValidationSums, append_line, evaluation_metrics, peak_memory
from codetune.train.model.flops import Flops
from codetune.train.model.new_tokens import NewTokenRate
from codetune.train.pacing import Pace
from codetune.train.plan import TrainPlan
from codetune.train.step.device import of_all_ranks
from codetune.train.step.objective import Objective
from codetune.train.step.probe import choose_objective
from codetune.train.tracking import Tracking
from codetune.units import duration_text

log = logging.getLogger(__name__)

_DAY = 86_400
_MOST_SKIPPED = 32  # Steps in a row that fp16 may skip. By then its loss scale has fallen to nothing.


class _StepFigures(NamedTuple):
    """One step, over all ranks."""

    mean_loss: float
    grad_norm: float
    must_stop: float  # 1 if any rank was asked to stop or could not fetch its rows, else 0.
    peak_memory: float
    affordable_steps: float  # How many more --time allows.
    trained: float  # The tokens that the loss counts.
    tokens: float
    flops: float


class ShardTrainer(compat.HookedTrainer):
    """To the Trainer the whole run is one epoch, of batches that start at whatever step it resumes."""

    model: Any
    model_wrapped: Any

    def __init__(
        self,
        model: Any,
        args: TrainingArguments,
        plan: TrainPlan,
        readers: list[SplitReader],
        run: RunState,
        stop: StopRequest,
        pace: Pace,
        tracking: Tracking,
        on_ready: Callable[[], None],
        on_progress: OnProgress,
    ) -> None:
        """`run` is advanced in place. `on_ready` is called once the model is known to work, before the first step."""
        super().__init__(model=model, args=args, callbacks=[_Hooks(self)])
        self.remove_callback(PrinterCallback)
        self.loss_is_scaled_for_ga = True  # So the Trainer does not divide the loss by the batches in a step.
        self.plan = plan
        self._readers = readers
        self.run = run
        self.stop = stop
        self._pace = pace
        self._tracking = tracking
        self.on_progress = on_progress
        self._on_ready = on_ready
        self.loader = Loader(
            plan.batch_size,
            args.process_index,
            args.world_size,
            plan.settings.cross_document_attention,
        )
        self.objective: Objective
        self._new_token_rate = NewTokenRate(model, plan)
        self._flops = Flops.of(model)
        self._step_counts: torch.Tensor  # Over all ranks: trained tokens, tokens and flops.
        self._bad_gradients = 0  # The steps in a row whose gradient was not finite.
        self._fetched_step: int | None = None
        self._totals = StepTotals()
        self._compiled = ExitStack()  # Holds the contexts that compiled layers need, until training ends.
        self._decays: list[float] = []  # The weight decay of each group in the optimiser.
        self._warned_of_length = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiled, compat.without_autocast_cache():
            return super().train(*args, **kwargs)

    # Batches and loss

    def get_train_dataloader(self) -> Any:
        """Yield the batches. Being lazy, this sees the batch size that `before_first_step` chooses later."""
        yield from self.loader.training(self._readers, self.plan.order, self.run.step)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> tuple[list[Any], Any]:
        """Return this rank's batches for a step, and the trained tokens of all ranks, by which the loss is divided."""
        self.check_accumulation(num_batches)
        self._fetch_rows_of(self.run.step)
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        trained = sum(batch.trained for batch in batches)
        tokens = sum(batch.size for batch in batches)
        flops = sum(self._flops(batch) for batch in batches)
        self._step_counts = of_all_ranks(self.args.device, trained, tokens, flops).sum(dim=0)
        trained_by_all = self._step_counts[0]
        return [{"batch": batch} for batch in batches], trained_by_all.clamp(min=1).float()

    def _fetch_rows_of(self, step: int) -> None:
        """Wait until this rank has the streamed shards that a step needs. Steps count from 0."""
        streamed = {
            number: reader
            for number, reader in enumerate(self._readers)
            if isinstance(reader, StreamedReader)
        }
        if not streamed or step == self._fetched_step:
            return
        for reader in streamed.values():
            reader.start_step(step)
        (pairs,) = self.plan.order.steps(step, most=1)
        for folder, row in pairs[self.loader.rank :: self.loader.ranks]:
            if folder in streamed:
                streamed[folder].require(row)
        self._fetched_step = step

    def _stop_unless_rows_arrive(self, step: int) -> None:
        """Fetch the next step's rows early. A failure only asks the run to stop, so that it can still save."""
        try:
            self._fetch_rows_of(step)
        except StoppedError:  # A stop has been requested already.
            return
        except CodetuneError as error:
            self.stop.failure = error

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Any:
        """Run forward and backward on a batch, which may be split into parts. Only the last part can end the step."""
        *firsts, last = self.objective.passes(inputs["batch"])
        step = super().training_step
        loss: Any = 0.0
        if firsts:
            with self.only_adding_to_gradient(model):
                loss = sum(step(model, {"batch": part}, num_items_in_batch) for part in firsts)
        return loss + step(model, {"batch": last}, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # Gradients are averaged over the ranks, which makes this the mean over the whole global batch.
        return self.objective(model, inputs["batch"]) * (self.args.world_size / num_items_in_batch)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate by sums over tokens, since the Trainer would average batches and repeat rows to fill the ranks."""
        started = time.monotonic()
        sums = {}
        self.model_wrapped.eval()
        for folder in self.plan.inputs.folders:
            if of_folder := self._evaluate_folder(folder, started):
                sums[folder.label] = of_folder
        metrics = evaluation_metrics(sums, by_folder=len(self.plan.inputs.folders) > 1)
        if metrics:
            self._after_evaluation(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        self._totals.started += time.monotonic() - started
        return metrics

    def _evaluate_folder(self, folder: Folder, started: float) -> ValidationSums | None:
        """Return a folder's sums over all ranks, or None without validation rows. Warn if the run will be long."""
        reader: SplitReader = ScoredRows(folder.path, folder.manifest, folder.tokenizer)
        # ScoredRows leaves file names out of the loss. A run begun by an older release goes on counting them.
        if self.run.identity["scores_names"]:
            reader = SplitReader(folder.path, folder.manifest, "validation")
        loss: Any = 0.0
        trained = 0
        split = folder.manifest.splits["validation"]
        title = f"Evaluating {folder.label} at step {self.run.step}"
        for number, batch in enumerate(self.loader.validation(reader), 1):
            for part in self.objective.passes(batch):
                loss += self.objective(self.model_wrapped, part).double()
            trained += batch.trained
            done = min(number * self.loader.batch_size * self.loader.ranks, split.rows)
            self.on_progress(Progress(title, done, split.rows, "rows"))
            seconds_per_row = (time.monotonic() - started) / done
            self._warn_if_long(seconds_per_row * self.plan.order.rows_before(self.plan.steps))
        if not len(reader):
            return None
        total_loss, total_trained = of_all_ranks(self.args.device, loss, trained).sum(dim=0).tolist()
        return ValidationSums(total_loss, total_trained, split.source_bytes)

    def _after_evaluation(self, metrics: dict[str, float]) -> None:
        """Record the figures. With --keep-best, ask for a checkpoint if the loss is the lowest after step 0."""
        loss = metrics["eval_loss"]
        run = self.run
        self._require_finite(loss, "validation loss")
        self._record(metrics)
        log.info(
            "Step %d: validation loss %.4f, %.4f bits per byte.",
            run.step,
            loss,
            metrics["eval_bits_per_byte"],
        )
        is_lowest = run.best_loss is None or loss < run.best_loss
        if self.plan.settings.keep_best and run.step > 0 and is_lowest:
            run.best_step = run.step
            run.best_loss = loss
            self.control.should_save = True

    # The course of the run

    def before_first_step(self) -> None:
        """Mend what a resume has loaded, choose how steps run, call `on_ready`, and evaluate if the run is new."""
        hardware = self.plan.hardware
        if hardware.uses_deepspeed:
            zero.check_engine(self.model_wrapped, hardware.zero)
            if self.run.step:
                compat.repair_after_loading(self.model_wrapped, self._decays)
        if self.run.step:
            self.follow_present_schedule(self.run.step + self.run.skipped_steps)
        self._choose_execution()
        self._on_ready()
        self._new_token_rate.start()
        if hardware.gpu:
            torch.cuda.reset_peak_memory_stats(self.args.device)
        if self.run.step == 0:
            self.run.first_losses = self._sample_losses()
            self.evaluate()
        self._totals = StepTotals()
        self.on_progress(Progress("Training", self.run.step, self.plan.steps, "steps"))

    def _choose_execution(self) -> None:
        """Find by trial passes how to compute the loss and which batch size fits. Record the choices and apply them."""
        self.objective, self.plan = choose_objective(
            self.model_wrapped, self.model, self.plan, self.args.device, self._compiled
        )
        self.run.execution = {
            "attention": self.objective.attention.name,
            "unpacked": self.objective.unpack_to is not None,
            "fused_loss": self.objective.fused_loss is not None,
            "compiled": self.objective.is_compiled,
            "compiled_shape": self.objective.shape,
            "batch_size": self.plan.batch_size,
            "checkpointing": self.plan.checkpointing,
        }
        self.change_accumulation(self.plan.accumulation)
        self.loader = replace(self.loader, batch_size=self.plan.batch_size)

    def end_step(self, loss: torch.Tensor, grad_norm: Any, learning_rate: float) -> None:
        """Check a step's figures, log them when due, and tell the Trainer whether to evaluate, save or stop."""
        self._new_token_rate.after_step()
        step = self.state.global_step
        control = self.control
        totals = self._totals
        if step < self.plan.steps:
            self._stop_unless_rows_arrive(step)
        figures = self._figures(loss, grad_norm)
        self._keep_pace(step, int(figures.affordable_steps))
        plan = self.plan  # `_keep_pace` may have shortened it.

        self.run.step = step
        self.state.epoch = step / plan.order.steps_per_epoch
        self.run.tokens += int(figures.tokens)
        self._require_finite(figures.mean_loss, "loss")
        self._check_gradient(figures.grad_norm)
        control.should_evaluate = plan.is_due(plan.eval_every, step)
        control.should_save = bool(figures.must_stop) or plan.is_due(plan.settings.save_every, step)
        control.should_training_stop |= bool(figures.must_stop) or step == plan.steps

        totals.add(figures.mean_loss, figures.trained, figures.tokens, figures.flops)
        note = f"loss {figures.mean_loss:.3f}, {totals.tokens / totals.seconds:,.0f} tokens/s"
        self.on_progress(Progress("Training", step, plan.steps, "steps", note))
        self._warn_if_long(totals.seconds / totals.steps * (plan.steps - step))
        if control.should_save or control.should_evaluate or plan.is_due(plan.settings.log_every, step):
            last = {"grad_norm": figures.grad_norm, "learning_rate": learning_rate, "tokens": self.run.tokens}
            self._record(totals.means(plan.hardware) | last | {"peak_memory": int(figures.peak_memory)})
            self._totals = StepTotals()

    def _figures(self, loss: torch.Tensor, grad_norm: Any) -> _StepFigures:
        """Combine a step's figures over the ranks, in one tensor, so that the step waits for the device only once."""
        device = self.args.device
        averaged = [loss, 0.0 if grad_norm is None else grad_norm]
        highest = [self.stop.is_set or bool(self.stop.failure), peak_memory(device)]
        lowest = [self._pace.affordable_steps()]
        by_rank = of_all_ranks(device, *averaged, *highest, *lowest)
        for_mean, for_max, for_min = torch.split(by_rank, [len(averaged), len(highest), len(lowest)], dim=1)
        combined = [for_mean.mean(dim=0), for_max.amax(dim=0), for_min.amin(dim=0)]
        return _StepFigures(*torch.cat([*combined, self._step_counts]).tolist())

    def _keep_pace(self, step: int, affordable: int) -> None:
        """Skip ahead in the schedule so that it ends within `affordable` more steps. End the run once it is used up."""
        left = max(self.plan.steps - step - self.run.skipped_steps, 0)
        if skipped := self._pace.steps_to_skip(left, affordable):
            self.follow_present_schedule(step + self.run.skipped_steps, skipped)
            self.run.skipped_steps += skipped
        if skipped == left and step < self.plan.steps:
            log.info("The time is up, so the run ends after %d of its %d steps.", step, self.plan.steps)
            self.plan = replace(self.plan, steps=step)
            self.run.steps = step

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Ignore the Trainer's own summary, which would count an epoch that is not ours."""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Also note the first optimiser's weight decays, which `compat.repair_after_loading` restores."""
        optimizer = super().create_optimizer(*args, **kwargs)
        self._decays = self._decays or [
            group["weight_decay"] for group in optimizer.param_groups if group["params"]
        ]
        return optimizer

    def save_checkpoint(self) -> None:
        """Write every rank's part. The first rank then seals the checkpoint and removes old ones."""
        started = time.monotonic()
        settings = self.plan.settings
        folder = runs.checkpoint_of(settings.out, self.run.step)
        self.run.sample_losses = self._sample_losses()
        if self.is_world_process_zero():
            write_companions(folder, self.plan, self.run)
        super().save_checkpoint()
        of_all_ranks(self.args.device, 0).tolist()  # Waits for every rank's part.
        if self.is_world_process_zero():
            checkpoints.seal(folder, self.run)
            checkpoints.rotate(settings.out, settings.keep_checkpoints, self.run.best_step)
        self._totals.started += time.monotonic() - started

    @torch.no_grad()
    def _sample_losses(self) -> list[float]:
        """Return the live model's losses on a few tokens, which its export must reproduce."""
        inputs, _ = self.objective.attention.inputs(sample_batch(self.plan.inputs), self.args.device)
        model = self.model_wrapped if self.plan.hardware.uses_deepspeed else self.model
        model.eval()
        with torch.compiler.set_stance("force_eager"):
            return token_losses(model(**inputs).logits, inputs["input_ids"])

    def _record(self, metrics: dict[str, float]) -> None:
        if self.is_world_process_zero():
            append_line(self.plan.settings.out, self.run.step, metrics)
            self._tracking.log(self.run.step, metrics)
        super().log(dict(metrics))

    def _check_gradient(self, norm: float) -> None:
        """Stop the run if the gradient is not finite.

        fp16 skips such a step and lowers its loss scale, so there the run stops only after many of them in a row.
        """
        self._bad_gradients = 0 if 0 <= norm < math.inf else self._bad_gradients + 1
        is_hopeless = self._bad_gradients >= min(_MOST_SKIPPED, self.plan.steps)
        if self.plan.hardware.precision != "fp16" or is_hopeless:
            self._require_finite(norm, "gradient")

    def _require_finite(self, value: float, name: str) -> None:
        if not 0 <= value < math.inf:  # DeepSpeed reports a gradient that is not finite as -1.
            whole = list(runs.checkpoints_in(self.plan.settings.out).values())
            kept = f"{whole[-1]} is the last good checkpoint" if whole else "No checkpoint was saved"
            raise CodetuneError(
                f"The {name} is not finite at step {self.run.step}, so the run stopped. "
                f"{kept}; try a lower --learning-rate or another --precision."
            )

    def _warn_if_long(self, seconds_left: float) -> None:
        if seconds_left > _DAY and not self.plan.hardware.gpu and not self._warned_of_length:
            self._warned_of_length = True
            log.warning(
                "On this CPU the run will take at least %s. Shorten it with --max-steps, or use a GPU.",
                duration_text(seconds_left),
            )


class _Hooks(TrainerCallback):
    def __init__(self, trainer: ShardTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.before_first_step()
