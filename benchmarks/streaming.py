"""Training from a remote folder beside a local one: `python -m benchmarks.streaming [mixed]`.

The cache holds a third of the folder, and so a window of about 64 shards, the least that the default gives.
 The server is on loopback, waits 50 ms, and fails one request in twenty.
The corpus is in the order of its packages, so a poor shuffle would show. `mixed` puts its files in a random order.
Local and streamed runs take turns, with three seeds, which also show how far two local runs differ by chance.
"""

import itertools
import multiprocessing
import os
import random
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import corpus
from codetune.models.runs import read_metrics
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.train import TrainSettings, train
from tests import tiny
from tests.shards.server import serving_folder

SEEDS = (0, 1, 2)


class Curve(NamedTuple):
    speed: float  # Tokens per second, from the first step to the last.
    losses: np.ndarray
    validation_loss: float


def train_an_epoch(out, shards, **more):
    settings = {"global_batch": 16, "batch_size": 16, "learning_rate": 3e-3, "epochs": 1, "save_every": 10**6}
    result = train(TrainSettings(shards=str(shards), out=out, eval_every=10**6, **settings, **more))
    lines = [line for line in read_metrics(out) if "loss" in line]
    tokens = np.diff([0, *(line["tokens"] for line in lines)])
    speed = tokens.sum() / (tokens / [line["tokens_per_second"] for line in lines]).sum()
    print(f"{out.name}: {speed:,.0f} tokens/s, and a validation loss of {result.eval_loss:.4f}", flush=True)
    return Curve(speed, np.array([line["loss"] for line in lines]), result.eval_loss)


def serve(shards, connection):
    with serving_folder(shards, latency=0.05, fault_rate=0.05) as server:
        connection.send(server.url)
        connection.recv()
    fetches = [count for path, count in server.served.items() if path.endswith(".arrow")]
    print(
        f"  {len(fetches)} shards were fetched, each at most {max(fetches)} times, with {server.faults} faults"
    )


@contextmanager
def remote(shards):
    """Yield the folder's URL. The server has a process of its own, so that it does not hold the trainer's GIL."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(shards, theirs), daemon=True)
    process.start()
    yield ours.recv()
    ours.send("stop")
    process.join()


def report(name, curves, pairs):
    speed = np.mean([curve.speed for curve in curves])
    losses = ", ".join(f"{curve.validation_loss:.3f}" for curve in curves)
    distance = np.mean([np.sqrt(np.mean((one.losses - other.losses) ** 2)) for one, other in pairs])
    print(
        f"{name}: {speed:,.0f} tokens/s; validation losses {losses}; {distance:.3f} from a local curve (RMS)"
    )


def main(folder, order="sorted"):
    model = tiny.save_model(folder / "model", tiny.save_tokenizer(folder / "tokenizer", tiny.byte_level()))
    # A real shard is far larger than any document, so the shards are all of one size.
    short = [record for record in corpus.files() if len(record["content"]) < 5000]
    if order == "mixed":
        random.Random(0).shuffle(short)
    source = tiny.write_jsonl(folder / "corpus.jsonl", short)
    shards = folder / "shards"
    layout = {"seq_length": 128, "shard_size": 12_000, "spy": False, "validation_size": 30}
    manifest = preprocess(PreprocessSettings(dataset=str(source), out=shards, model=str(model), **layout))
    print(f"{len(manifest.splits['train'].shards)} shards, {manifest.tokens:,} tokens")

    a_third = f"{manifest.shard_bytes / 3e6:.4f}MB"
    local = []
    streamed = []
    for seed in SEEDS:
        local.append(train_an_epoch(folder / f"local-{seed}", shards, seed=seed))
        with remote(shards) as url:
            streamed.append(train_an_epoch(folder / f"streamed-{seed}", url, seed=seed, cache_size=a_third))
    report("Local", local, itertools.combinations(local, 2))
    report("Streamed", streamed, itertools.product(streamed, local))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["CODETUNE_CACHE"] = f"{temporary}/cache"
        main(Path(temporary), *sys.argv[1:])
