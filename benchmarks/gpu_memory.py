"""The memory estimate against a GPU's true peak, for real shapes: python -m benchmarks.gpu_memory [CASE ...]

Each case trains two steps on rows of 4,096 tokens, one row at once, in a process of its own.
"""

import contextlib
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch

from benchmarks.gpu import make_model, make_shards
from codetune.train import TrainSettings, train

LORA = {"lora_rank": 16}
KEEPING = {"gradient_checkpointing": False}
# The model and its flags. Unless they say otherwise, activations are recomputed.
CASES = {
    "1.5B": ("1.5B", {}),
    "1.5B-keeping": ("1.5B", KEEPING),
    "1.5B-zero2": ("1.5B", {"zero": 2}),
    "1.5B-offload": ("1.5B", {"offload": True}),
    "1.5B-zero3-offload": ("1.5B", {"zero": 3, "offload": True}),
    "7B-LoRA": ("7B-LoRA", LORA),
    "7B-LoRA-keeping": ("7B-LoRA", LORA | KEEPING),
    "7B-QLoRA": ("7B-LoRA", LORA | {"quantize": "4bit"}),
    "tiny": ("tiny", LORA),  # To try this script.
}
# QLoRA must load and train within what a card of 12 GB leaves beside CUDA's own share.
LIMITS = {"7B-QLoRA": 11.3e9}
STEPS = 2


def stop_after_the_steps(progress):
    if progress.phase == "Training" and progress.done == STEPS:
        raise StopIteration


def measure(case, out):
    name, flags = CASES[case]
    model, _ = make_model(name)
    settings = TrainSettings(
        shards=str(make_shards(name)),
        model=str(model),
        out=out,
        max_steps=100,
        batch_size=1,
        global_batch=2,
        compile=False,
        **{"gradient_checkpointing": True} | flags,
    )
    estimate = train(replace(settings, dry_run=True)).memory_per_device
    if case in LIMITS:
        torch.cuda.set_per_process_memory_fraction(LIMITS[case] / torch.cuda.mem_get_info()[1])
    with contextlib.suppress(StopIteration):
        train(settings, stop_after_the_steps)
    peak = torch.cuda.max_memory_allocated()
    reserved = torch.cuda.max_memory_reserved()
    sizes = " | ".join(f"{size / 1e9:.1f} GB" for size in (estimate, peak, reserved))
    print(f"| {case} | {sizes} | {estimate / peak - 1:+.0%} |", flush=True)


def main(cases):
    if len(cases) == 1:
        with tempfile.TemporaryDirectory() as out:
            measure(cases[0], out)
        return
    print("| Case | Estimate | Tensors at the peak | Reserved | Error |", flush=True)
    for case in cases:
        subprocess.run([sys.executable, "-m", "benchmarks.gpu_memory", case], check=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [case for case in CASES if case != "tiny"])
