"""Measures how fast this machine multiplies matrices, which a card's name does not tell."""

import functools
import time

import torch

from codetune.train.distributed.hardware import Hardware

# What a model reaches of that speed. The first is checked against runs of SmolLM2-135M; the second is an estimate.
_SHARE_ON_A_CPU = 0.75
SHARE_ON_A_GPU = 0.42
_TRIALS = 5


def training_speed(hardware: Hardware) -> float:
    """Return the operations per second that an uncompiled run may reach on all of its devices."""
    speed = matrix_speed(hardware.gpu, hardware.dtype)
    return SHARE_ON_A_GPU * speed * hardware.devices if hardware.gpu else _SHARE_ON_A_CPU * speed


@functools.cache
def matrix_speed(gpu: bool, dtype: torch.dtype) -> float:
    """Return the operations per second of a large matrix product on one card, or on the CPU."""
    size = 4096 if gpu else 768
    matrix = torch.ones(size, size, dtype=dtype, device="cuda" if gpu else "cpu")
    times = []
    for _ in range(_TRIALS):
        started = time.perf_counter()
        torch.mm(matrix, matrix)[0, 0].item()  # Reading a value waits for the card.
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
