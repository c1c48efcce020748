"""--report-to: a run stays one run in MLflow, TensorBoard and Weights & Biases, however often it is resumed.

The Trainer's own callbacks for the first two would start a new run each time, and log its idea of the run's length.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from codetune.errors import CodetuneError
from codetune.files import read_json, write_text
from codetune.models.runs import TENSORBOARD, TRACKING
from codetune.train.distributed.signals import StoppedError
from codetune.train.plan import TrainPlan

log = logging.getLogger(__name__)


class Tracker(Protocol):
    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def end(self, facts: dict[str, str], status: str) -> None: ...


class Tracking:
    """The trackers of the first rank."""

    def __init__(self, plan: TrainPlan, checkpoint: Path | None) -> None:
        """`checkpoint` is the one that the run resumes from. Its run's id in each tracker is read from beside it."""
        self.plan = plan  # --time may shorten it.
        self._trackers: list[Tracker] = []
        self._file = plan.settings.out / TRACKING
        self._ids = read_json(checkpoint.parent / TRACKING) if checkpoint else {}

    def start(self, step: int) -> None:
        """Open the trackers, in the resumed run if there is one, and store their ids. `step` is the last one done."""
        names = self.plan.settings.trackers
        if "mlflow" in names:
            # An error stops a new run, but not a resumed one, which may have been requeued while the server is down.
            with _not_stopping_the_run() if "mlflow" in self._ids else nullcontext():
                tracker = _MLflow(self.plan, self._ids.get("mlflow"))
                self._ids["mlflow"] = tracker.run_id
                self._trackers.append(tracker)
        if "tensorboard" in names:
            self._trackers.append(_TensorBoard(self.plan, step))
        if self._ids:
            write_text(self._file, json.dumps(self._ids))
        else:
            self._file.unlink(missing_ok=True)

    def name_the_wandb_run(self) -> None:
        """Tell the Trainer's callback which run to open."""
        if "wandb" in self.plan.settings.trackers:
            run_id = self._ids.setdefault("wandb", os.environ.get("WANDB_RUN_ID") or os.urandom(8).hex())
            os.environ.update(WANDB_RUN_ID=run_id, WANDB_RESUME="allow")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for tracker in self._trackers:
            with _not_stopping_the_run():
                tracker.log(step, metrics)

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Close the run with the status that its end deserves."""
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except (StoppedError, KeyboardInterrupt):
            status = "KILLED"
            raise
        finally:
            for tracker in self._trackers:
                with _not_stopping_the_run():
                    tracker.end(_length_of(self.plan), status)


class _MLflow:
    def __init__(self, plan: TrainPlan, run_id: str | None) -> None:
        """Reopen the run `run_id`, or start a new one without it."""
        import mlflow

        self._mlflow = mlflow
        try:
            if run_id:
                mlflow.start_run(run_id)
            else:
                tags = json.loads(os.environ.get("MLFLOW_TAGS", "{}"))
                mlflow.start_run(run_name=plan.settings.run_name, tags=tags)
                mlflow.log_params(_settings_of(plan))
            # A resume may change the length, and MLflow lets tags change but not parameters.
            mlflow.set_tags(_length_of(plan))
        except mlflow.MlflowException as error:
            raise CodetuneError(
                f"MLflow refuses the run ({error.error_code}). Check MLFLOW_TRACKING_URI."
            ) from None
        self.run_id: str = mlflow.active_run().info.run_id

    def log(self, step: int, metrics: dict[str, float]) -> None:
        # No step waits for the server.
        self._mlflow.log_metrics(metrics, step, synchronous=False, run_id=self.run_id)

    def end(self, facts: dict[str, str], status: str) -> None:
        self._mlflow.flush_async_logging()
        self._mlflow.set_tags(facts)
        self._mlflow.end_run(status)


class _TensorBoard:
    def __init__(self, plan: TrainPlan, step: int) -> None:
        """`step` is the last one done: that of the resumed checkpoint, or 0."""
        from torch.utils.tensorboard import SummaryWriter

        folder = os.environ.get("TENSORBOARD_LOGGING_DIR") or plan.settings.out / TENSORBOARD
        # purge_step hides the steps that were logged after the checkpoint, and that are now done again.
        self._writer = SummaryWriter(str(folder), purge_step=step + 1 if step else 0)
        self._step = step
        self._describe(_settings_of(plan) | _length_of(plan))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._step = step
        for name, value in metrics.items():
            tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()

    def end(self, facts: dict[str, str], status: str) -> None:
        self._describe(facts)
        self._writer.close()

    def _describe(self, facts: dict[str, str]) -> None:
        for name, value in facts.items():
            self._writer.add_text(name, f"    {json.dumps(value)}", self._step)  # Indented, it stays text.


def _settings_of(plan: TrainPlan) -> dict[str, str]:
    """Return what a resume cannot change. `shards` has the folders' fingerprints."""
    identity = plan.identity()
    return {
        name: ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in identity.items()
    }


def _length_of(plan: TrainPlan) -> dict[str, str]:
    return {"steps": str(plan.steps), "epochs": f"{plan.epochs:.4g}", "tokens": str(plan.tokens)}


@contextmanager
def _not_stopping_the_run() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its text may hold the server's password.
        log.warning(
            "A tracker of --report-to failed (%s). metrics.jsonl has every figure.", type(error).__name__
        )
