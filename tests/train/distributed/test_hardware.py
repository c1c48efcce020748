"""Which engine the devices get, and a card that torch cannot use."""

import os
import shutil
import types
from pathlib import Path

import pytest
import torch

from codetune.train.distributed import gpus, speeds
from tests.train.conftest import Run


@pytest.fixture
def cards(monkeypatch):
    def show(count, capability=(9, 0)):
        answers = {"is_available": True, "device_count": count, "is_bf16_supported": True}
        answers |= {"get_device_properties": types.SimpleNamespace(total_memory=80 * 10**9)}
        answers |= {"get_device_name": "Card", "get_device_capability": capability}
        for name, answer in (
            answers | {"get_arch_list": ["sm_75", "sm_90", "sm_120", "compute_120"]}
        ).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr("codetune.train.distributed.hardware.free_memory", lambda card: 79 * 10**9)
        monkeypatch.setattr(speeds, "matrix_speed", lambda gpu, dtype: 790e12)

    return show


@pytest.mark.parametrize(
    ("count", "flags", "words"),
    [
        (1, (), "1 GPU, fp32."),
        (8, ("--devices", 1), "1 GPU, fp32."),
        (2, (), "2 GPUs, fp32, ZeRO-2."),
        (1, ("--offload",), "1 GPU, fp32, ZeRO-2."),
        (1, ("--zero", 3), "1 GPU, fp32, ZeRO-3."),
    ],
)
def test_one_gpu_gets_deepspeed_only_when_asked(attempt_training, cards, count, flags, words):
    cards(count)
    assert words in attempt_training("--dry-run", *flags).ok().err


@pytest.mark.slow
def test_a_run_resumes_at_the_stage_that_it_had(train, attempt_training, cards):
    flags = ("--max-steps", 4, "--save-every", 2)
    whole = train(*flags, "--zero", 2, out="whole")
    shutil.copytree(whole.path, "run", ignore=shutil.ignore_patterns("final", "checkpoint-4"))
    assert "ZeRO-2" in attempt_training(*flags, "--resume").ok().err
    Run("run").assert_like(whole, tolerance=1e-6)
    cards(1)
    assert "1 GPU, fp32, ZeRO-2." in attempt_training(*flags, "--resume", "--dry-run").ok().err


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Has a card on its bus, and a driver if a version is given."""

    def install(driver, cuda):
        for name, text in {"vendor": "0x10de\n", "class": "0x030200\n"}.items():
            Path("pci/0000:01:00.0").mkdir(parents=True, exist_ok=True)
            Path("pci/0000:01:00.0", name).write_text(text)
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\nexit {0 if driver else 9}\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setattr(gpus, "_PCI_DEVICES", Path("pci"))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.mark.parametrize(
    ("driver", "cuda", "words"),
    [("550.54.15", "13.0", "driver 550.54.15"), ("580.1", None, "for CPUs"), ("", "13.0", "--gpus all")],
)
def test_a_card_that_torch_cannot_use_stops_the_run(
    attempt_training, machine, monkeypatch, driver, cuda, words
):
    machine(driver, cuda)
    attempt_training().refused(words, "CUDA_VISIBLE_DEVICES")
    assert not Path("run").exists()
    assert words in attempt_training("--dry-run").ok().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "NVIDIA" not in attempt_training("--max-steps", 1).ok().err


@pytest.mark.parametrize(("capability", "cuda"), [((7, 0), "12.6"), ((10, 0), "13")])
def test_a_card_for_which_torch_has_no_kernels_stops_the_run(attempt_training, cards, capability, cuda):
    cards(1, capability)
    attempt_training().refused("no kernels", f"CUDA {cuda}")
