"""Training beside TRL and a plain Trainer, on a GPU if there is one: python -m benchmarks.training [PART ...]

The parts are step, code, memory, instructions and loader. All of them run by default.
"""

import itertools
import statistics
import sys
import time
import timeit
import tracemalloc
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import codetune
from benchmarks import corpus
from benchmarks.timing import OUT
from benchmarks.trainers import Job, rows_of_the_steps
from codetune.models.loading import has_native_bf16
from codetune.models.runs import read_metrics
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.shards.reader import SplitReader
from codetune.train import TrainSettings, train
from codetune.train.data.batches import Loader, make_batch
from codetune.train.data.order import Order
from codetune.train.model.flops import Flops

GPU = torch.cuda.is_available()
STEPS, SCALE = (40, 8) if GPU else (6, 1)


def shards(source, **settings):
    out = corpus.WORK / f"shards-{source.stem}"
    settings = {"spy": False, "validation_fraction": 0, "overwrite": True} | settings
    return out, preprocess(PreprocessSettings(dataset=str(source), out=out, **settings))


def compare(title, ways, folder, batch, steps=STEPS):
    print(f"{title}: trained tokens/s, codetune's lead, peak memory, mean loss", flush=True)
    ours = None
    for way in ways:
        result = Job(way, str(folder), batch, steps).measure()
        ours = ours or result
        figures = (
            f"{result['speed']:9,.0f}{ours['speed'] / result['speed']:7.2f}x{result['memory'] / 1e9:7.1f} GB"
        )
        print(f"  {way:<18}{figures}{result['loss']:8.3f}", flush=True)


def step():
    """The step that `tune` takes on a CPU, which has one row, beside the fastest of some matrix products."""
    folder, _ = shards(Path(codetune.__file__).parent)
    flops_of = Flops.of(AutoModelForCausalLM.from_pretrained(corpus.SMOLLM2))
    batches = [make_batch(rows, False) for rows in rows_of_the_steps(folder, 1, 12)]
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        if precision == "bf16" and not has_native_bf16(gpu=False):
            continue
        settings = {"global_batch": 1, "max_steps": len(batches), "log_every": 1, "precision": precision}
        train(TrainSettings(shards=str(folder), out=OUT, overwrite=True, **settings))
        speeds = [line["tokens_per_second"] for line in read_metrics(OUT) if "loss" in line]
        flops = statistics.median(
            speed * flops_of(batch) / batch.size for speed, batch in zip(speeds, batches, strict=True)
        )
        limit = max(matrix_product(size, dtype) for size in (768, 1024, 2048))
        share = f"{flops / 1e9:.0f} of {limit / 1e9:.0f} GFLOP/s, {flops / limit:.0%}"
        print(f"{precision}: {statistics.median(speeds):.0f} tokens/s, {share}", flush=True)


def matrix_product(size, dtype):
    matrix = torch.randn(size, size, dtype=dtype)
    return 2 * size**3 / statistics.median(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=15))


def code():
    ways = ["codetune", "plain", "trl", "trl-compiled", "codetune-compiled"]
    compare(f"Code, {SCALE} x 1,024 tokens a step", ways, shards(corpus.parquet())[0], SCALE)


def memory():
    compare("Code, 4 x 1,024 tokens a step", ["codetune", "plain", "trl"], shards(corpus.parquet())[0], 4, 2)


def instructions():
    ways, folder = ["codetune", "padded", "trl", "trl-compiled"], shards(corpus.pairs(), seq_length=512)[0]
    compare(
        f"Instructions, {2 * SCALE} x 512 tokens a step", ways, folder, 2 * SCALE, min(STEPS, 40 // SCALE)
    )


def loader():
    for copies in (1, 10):
        folder, manifest = shards(corpus.parquet(copies=copies))
        readers, rows = [SplitReader(folder, manifest, "train")], [manifest.splits["train"].rows]

        def epoch(readers=readers, rows=rows):
            batches = Loader(8, 0, 1, False).training(readers, Order(rows, rows, 8, 0), 0)
            return sum(len(batch.positions) for batch in itertools.islice(batches, rows[0] // 8))

        started = time.monotonic()
        speed = epoch() / (time.monotonic() - started)
        tracemalloc.start()
        epoch()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"Loader, {copies}x the corpus: {speed / 1e6:.0f}M tokens/s, {peak / 1e6:.1f} MB allocated at the peak"
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["step", "code", "memory", "instructions", "loader"]:
        globals()[part]()
