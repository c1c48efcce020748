"""Training beside TRL and a plain Trainer, on a GPU if there is one: python -m benchmarks.training [PART ...]

The parts are code, memory, instructions and loader. All of them run by default.
"""

import itertools
import sys
import time
import tracemalloc

import torch

from benchmarks import corpus
from benchmarks.trainers import Job
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.shards.reader import SplitReader
from codetune.train.data.batches import Loader
from codetune.train.data.order import Order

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
    for part in sys.argv[1:] or ["code", "memory", "instructions", "loader"]:
        globals()[part]()
