"""The Hugging Face Trainer, with our batches, our loss, and checkpoints that are known to be whole."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from codetune.errors import CodetuneError
from codetune.progress import OnProgress, Progress
from codetune.shards.reader import SplitReader
from codetune.train import checkpoints
from codetune.train.checkpoints import RunState
from codetune.train.data.batches import Loader
from codetune.train.distributed import zero
from codetune.train.distributed.signals import StopRequest
from codetune.train.export import write_companions
from codetune.train.model.build import compile_layers
from codetune.train.model.new_tokens import FastRows
from codetune.train.plan import Plan
from codetune.train.step.probe import Objective, choose_objective
from codetune.units import duration_text

log = logging.getLogger(__name__)

_DAY = 86_400
_MOST_SKIPPED = 32  # In a row. By then the scale has fallen to nothing.


class ShardTrainer(Trainer):
    """To the Trainer the whole run is one epoch, of batches that start at whatever step it resumes."""

    model: Any
    model_wrapped: Any

    def __init__(
        self,
        model: Any,
        args: TrainingArguments,
        plan: Plan,
        run: RunState,
        stop: StopRequest,
        on_ready: Callable[[], None],
        on_progress: OnProgress,
    ) -> None:
        super().__init__(model=model, args=args, callbacks=[_Hooks(self)])
        self.remove_callback(PrinterCallback)
        self.loss_is_scaled_for_ga = True
        self.plan, self.run, self.stop, self.on_progress = plan, run, stop, on_progress
        self._on_ready = on_ready
        self.loader = Loader(
            plan.settings.batch_size,
            args.process_index,
            args.world_size,
            plan.settings.cross_document_attention,
        )
        self.objective: Objective
        self._fast_rows = FastRows(model, plan)
        self._step_trained = self._skipped = 0
        self._window = _Window()
        self._decays: list[float] = []
        self._warned_of_length = False

    # Batches and loss

    def get_train_dataloader(self) -> Any:
        return self.loader.training(self._readers("train"), self.plan.order, self.run.step)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> tuple[list[Any], int]:
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        trained, tokens = self._sum(
            sum(batch.trained for batch in batches), sum(batch.size for batch in batches)
        )
        self._step_trained = int(trained)
        self.run.tokens += int(tokens)
        self._window.tokens += int(tokens)
        return [{"batch": batch} for batch in batches], max(int(trained), 1)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # Gradients are averaged over the ranks, which makes this the mean over the whole global batch.
        return self.objective(model, inputs["batch"]) * (self.args.world_size / num_items_in_batch)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Sums losses and tokens, where the Trainer would average batches and repeat rows to fill the ranks."""
        started, sums = time.monotonic(), {}
        self.model_wrapped.eval()
        for folder, reader in zip(self.plan.inputs.folders, self._readers("validation"), strict=True):
            loss, trained, split = 0.0, 0, folder.manifest.splits["validation"]
            for number, batch in enumerate(self.loader.validation(reader), 1):
                loss, trained = (
                    loss + float(self.objective(self.model_wrapped, batch)),
                    trained + batch.trained,
                )
                done = min(number * self.loader.batch_size * self.loader.ranks, split.rows)
                self.on_progress(
                    Progress(f"Evaluating {folder.label} at step {self.run.step}", done, split.rows, "rows")
                )
                self._warn_if_long(
                    (time.monotonic() - started) / done * self.plan.order.rows_before(self.plan.steps)
                )
            if len(reader):
                sums[folder.label] = (*self._sum(loss, trained), split.source_bytes)
        metrics = _evaluation_metrics(sums, by_folder=len(self.plan.inputs.folders) > 1)
        if metrics:
            self._after_evaluation(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        self._window.started += time.monotonic() - started
        return metrics

    def _after_evaluation(self, metrics: dict[str, float]) -> None:
        loss, run = metrics["eval_loss"], self.run
        self._require_finite(loss, "validation loss")
        self._record(metrics)
        log.info(
            "Step %d: validation loss %.4f, %.4f bits per byte.",
            run.step,
            loss,
            metrics["eval_bits_per_byte"],
        )
        if self.plan.settings.keep_best and run.step and (run.best_loss is None or loss < run.best_loss):
            run.best_step, run.best_loss, self.control.should_save = run.step, loss, True

    # The course of the run

    def before_first_step(self) -> None:
        hardware = self.plan.hardware
        if hardware.uses_deepspeed:
            zero.check_engine(self.model_wrapped, hardware.zero)
            if self.run.step:
                zero.repair_after_loading(self.model_wrapped, self._decays)
        self.objective = choose_objective(self.model_wrapped, self.model, self.plan, self.args.device)
        self._on_ready()
        self._fast_rows.start()
        if self.plan.settings.compile:
            compile_layers(self.model)
        if self.run.step == 0:
            self.evaluate()
        self._window = _Window()
        self.on_progress(Progress("Training", self.run.step, self.plan.steps, "steps"))

    def after_step(self) -> None:
        self._fast_rows.after_step()
        settings, step, control = self.plan.settings, self.state.global_step, self.control
        self.run.step, self.state.epoch = step, step / self.plan.order.steps_per_epoch
        stopping = self._sum(self.stop.is_set)[0] > 0
        control.should_evaluate = self.plan.is_due(self.plan.eval_every, step)
        control.should_save = stopping or self.plan.is_due(settings.save_every, step)
        control.should_training_stop |= stopping

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Gets every step's figures, before anything is saved. Those that are due go on to the metrics."""
        if "loss" not in logs:
            return
        window, control = self._window, self.control
        self._require_finite(logs["loss"], "loss")
        self._check_gradient(logs.get("grad_norm", 0.0))
        window.loss += logs["loss"] * self._step_trained
        window.trained += self._step_trained
        window.steps += 1
        seconds = time.monotonic() - window.started
        note = f"loss {logs['loss']:.3f}, {window.tokens / seconds:,.0f} tokens/s"
        self.on_progress(Progress("Training", self.run.step, self.plan.steps, "steps", note))
        self._warn_if_long(seconds / window.steps * (self.plan.steps - self.run.step))
        if (
            control.should_save
            or control.should_evaluate
            or self.plan.is_due(self.plan.settings.log_every, self.run.step)
        ):
            means = {
                "loss": window.loss / max(window.trained, 1),
                "tokens_per_second": window.tokens / seconds,
            }
            self._record(logs | means | {"tokens": self.run.tokens})
            self._window = _Window()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        self._decays = self._decays or [
            group["weight_decay"] for group in optimizer.param_groups if group["params"]
        ]
        return optimizer

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        started, settings = time.monotonic(), self.plan.settings
        folder = checkpoints.checkpoint_of(settings.out, self.run.step)
        if self.is_world_process_zero():
            write_companions(folder, self.plan.inputs)
        super()._save_checkpoint(model, trial)
        self._sum(0)  # Waits for every rank's part.
        if self.is_world_process_zero():
            checkpoints.seal(folder, self.run)
            checkpoints.rotate(settings.out, settings.keep_checkpoints, self.run.best_step)
        self._window.started += time.monotonic() - started

    def _record(self, metrics: dict[str, float]) -> None:
        if self.is_world_process_zero():
            line = {"step": self.run.step} | {
                name: v if math.isfinite(v) else None for name, v in metrics.items()
            }
            with Path(self.plan.settings.out, checkpoints.METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        super().log(dict(metrics))

    def _check_gradient(self, norm: float) -> None:
        """In fp16 an overflow only skips its step and halves the loss's scale, unless that never helps."""
        self._skipped = 0 if 0 <= norm < math.inf else self._skipped + 1
        if self.plan.hardware.precision != "fp16" or self._skipped >= min(_MOST_SKIPPED, self.plan.steps):
            self._require_finite(norm, "gradient")

    def _require_finite(self, value: float, name: str) -> None:
        if not 0 <= value < math.inf:  # DeepSpeed reports a gradient that is not finite as -1.
            whole = list(checkpoints.checkpoints_in(self.plan.settings.out).values())
            kept = f"{whole[-1]} is the last good checkpoint" if whole else "No checkpoint was saved"
            raise CodetuneError(
                f"The {name} is not finite at step {self.run.step}, so the run stopped. "
                f"{kept}; try a lower --learning-rate or another --precision."
            )

    def _warn_if_long(self, left: float) -> None:
        if left > _DAY and not self.plan.hardware.gpu and not self._warned_of_length:
            self._warned_of_length = True
            log.warning(
                "On this CPU the run will take at least %s. Shorten it with --max-steps, or use a GPU.",
                duration_text(left),
            )

    def _readers(self, split: str) -> list[SplitReader]:
        return [SplitReader(folder.path, folder.manifest, split) for folder in self.plan.inputs.folders]

    def _sum(self, *values: float) -> list[float]:
        """Each value added up over the ranks."""
        totals = torch.tensor(values, dtype=torch.float64, device=self.args.device)
        if self.args.world_size > 1:
            torch.distributed.all_reduce(totals)
        return totals.tolist()


class _Window:
    """The steps since the last line of metrics."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.loss = 0.0
        self.steps = self.tokens = self.trained = 0


class _Hooks(TrainerCallback):
    def __init__(self, trainer: ShardTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.before_first_step()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.after_step()


def _evaluation_metrics(sums: dict[str, tuple[float, ...]], by_folder: bool) -> dict[str, float]:
    """From each folder's summed loss, trained tokens and source bytes."""
    parts: dict[str, tuple[float, ...]] = {}
    if sums:
        parts[""] = tuple(map(math.fsum, zip(*sums.values(), strict=True)))
    parts |= {f"/{label}": part for label, part in sums.items() if by_folder}
    metrics = {}
    for suffix, (loss, trained, source_bytes) in parts.items():
        metrics[f"eval_loss{suffix}"] = loss / max(trained, 1)
        metrics[f"eval_bits_per_byte{suffix}"] = loss / math.log(2) / max(source_bytes, 1)
    return metrics
