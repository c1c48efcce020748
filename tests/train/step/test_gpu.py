"""What only a GPU runs: flash attention, Triton's kernels, fp16 with loss scaling, NCCL and offload."""

import warnings

import pytest
import torch

from codetune.train import TrainSettings, train
from tests.conftest import run_process
from tests.train.conftest import BASE, Run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
]


@pytest.mark.parametrize(
    "flags",
    [
        ("--zero", 0, "--precision", "bf16"),
        ("--precision", "bf16", "--compile"),
        ("--zero", 0, "--precision", "fp16"),
        ("--zero", 2, "--precision", "fp16"),
        ("--zero", 2, "--precision", "bf16", "--compile"),
        ("--zero", 3, "--precision", "bf16", "--offload", "--gradient-checkpointing"),
    ],
)
def test_a_gpu_run_follows_the_cpus(shards, flags):
    arguments = ("train", "--shards", shards, *BASE, "--max-steps", 5)
    run_process(*arguments, "--out", "cpu", env={"CUDA_VISIBLE_DEVICES": ""}).ok()
    notes = run_process(*arguments, "--out", "gpu", "--devices", 1, *flags).ok().err
    assert "1 GPU" in notes
    assert ("ZeRO" in notes) == (flags[0] == "--zero" and flags[1] > 0)
    assert "Loss: fused" in notes
    assert ("Compiled for batches" in notes) == ("--compile" in flags)
    if torch.cuda.get_device_capability() >= (8, 0):
        assert "Attention: varlen." in notes or "Attention: flash_attention_3." in notes
    for name in ("loss", "eval_loss"):
        assert Run("gpu").series(name) == pytest.approx(Run("cpu").series(name), rel=0.02)


@pytest.mark.parametrize("settings", [{}, {"compile": True}, {"lora_rank": 2}])
def test_a_step_waits_for_the_gpu_once(shards, settings):
    def listen(progress):
        if progress.phase == "Training" and progress.done in (2, 5):
            torch.cuda.set_sync_debug_mode("warn" if progress.done == 2 else "default")

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        train(TrainSettings(shards=str(shards), max_steps=6, devices=1, precision="bf16", **settings), listen)
    assert sum("called a synchronizing" in str(warning.message) for warning in seen) == 3
