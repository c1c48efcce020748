"""--report-to, over a resume."""

import shutil

import pytest


def test_tensorboard_has_one_run_with_each_step_once(train, shards):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = ("--report-to", "tensorboard", "--max-steps", 4, "--save-every", 2)
    train(*flags)
    for name in ("final", "checkpoint-4"):
        shutil.rmtree(f"run/{name}")
    run = train(*flags, "--resume")
    (folder,) = {file.parent for file in run.path.rglob("events.*")}
    events = EventAccumulator(str(folder)).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(run.series("loss"))
    assert [event.step for event in events.Scalars("eval/loss")] == [0, 4]
    assert shards.manifest["fingerprint"] in str(events.Tensors("shards/text_summary")[-1])


@pytest.mark.slow
def test_mlflow_has_one_run_with_its_true_length(train, attempt_training, shards, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    import mlflow

    train("--report-to", "mlflow", "--max-steps", 2)
    resumed = train("--report-to", "mlflow", "--max-steps", 4, "--resume")
    (run,) = mlflow.search_runs(output_format="list")
    assert (run.info.status, run.data.tags["steps"]) == ("FINISHED", "4")
    assert run.data.params["shards"] == shards.manifest["fingerprint"]
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert {point.step: point.value for point in history} == dict(enumerate(resumed.series("loss"), 1))

    attempt_training("--report-to", "mlflow", "--overwrite", "--learning-rate", 1e30).refused("not finite")
    assert [run.info.status for run in mlflow.search_runs(output_format="list")] == ["FAILED", "FINISHED"]
