"""What only a GPU runs: half precision with loss scaling, flash attention where installed, NCCL and offload."""

import pytest
import torch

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
        ("--zero", 0, "--precision", "fp16"),
        ("--zero", 2, "--precision", "fp16"),
        ("--zero", 2, "--precision", "bf16", "--compile"),
        ("--zero", 3, "--precision", "bf16", "--offload", "--gradient-checkpointing"),
    ],
)
def test_a_gpu_run_follows_the_cpus(shards, flags):
    arguments = ("train", "--shards", shards, *BASE, "--max-steps", 5)
    run_process(*arguments, "--out", "cpu", env={"CUDA_VISIBLE_DEVICES": ""}).ok()
    assert (
        "1 GPU"
        in run_process(*arguments, "--out", "gpu", "--devices", 1, *flags, env={"CUDA_VISIBLE_DEVICES": "0"})
        .ok()
        .err
    )
    for name in ("loss", "eval_loss"):
        assert Run("gpu").series(name) == pytest.approx(Run("cpu").series(name), rel=0.02)
