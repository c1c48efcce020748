"""Training from a remote folder beside a local one: `python -m benchmarks.streaming`.

The cache holds a tenth of the folder. The server is on loopback, waits 50 ms, and fails one request in twenty.
The corpus is in the order of its packages, so a poor shuffle would show. A second local seed shows how far two
curves differ by chance.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import corpus
from codetune.models.runs import read_metrics
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.train import TrainSettings, train
from tests import tiny
from tests.shards.server import serving_folder


def curve(folder, name, shards, **more):
    """Train for an epoch. Return the tokens per second from the first step to the last, and the losses."""
    settings = {"global_batch": 16, "batch_size": 16, "learning_rate": 3e-3, "epochs": 1, "save_every": 10**6}
    result = train(TrainSettings(shards=str(shards), out=folder / name, eval_every=10**6, **settings, **more))
    lines = [line for line in read_metrics(folder / name) if "loss" in line]
    tokens = np.diff([0, *(line["tokens"] for line in lines)])
    speed = tokens.sum() / (tokens / [line["tokens_per_second"] for line in lines]).sum()
    print(f"{name}: {speed:,.0f} tokens/s, and a validation loss of {result.eval_loss:.4f}", flush=True)
    return speed, np.array([line["loss"] for line in lines])


def main(folder):
    model = tiny.save_model(folder / "model", tiny.save_tokenizer(folder / "tokenizer", tiny.byte_level()))
    # A real shard is far larger than any document, so the shards are all of one size.
    short = [record for record in corpus.files() if len(record["content"]) < 5000]
    source = tiny.write_jsonl(folder / "corpus.jsonl", short)
    shards = folder / "shards"
    layout = {"seq_length": 128, "shard_size": 12_000, "spy": False, "validation_size": 6}
    manifest = preprocess(PreprocessSettings(dataset=str(source), out=shards, model=str(model), **layout))
    print(f"{len(manifest.splits['train'].shards)} shards, {manifest.tokens:,} tokens")

    first_speed, first = curve(folder, "local", shards)
    with serving_folder(shards, latency=0.05, fault_rate=0.05) as server:
        speed, streamed = curve(
            folder, "streamed", server.url, cache_size=f"{manifest.shard_bytes / 1e7:.4f}MB"
        )
    second_speed, second = curve(folder, "another seed", shards, seed=1)
    with serving_folder(shards) as roomy:
        _, wide = curve(folder, "window of 32", roomy.url)
    fetches = [count for path, count in server.served.items() if path.endswith(".arrow")]
    print(f"{2 * speed / (first_speed + second_speed):.1%} of the local speed, with {server.faults} faults")
    print(f"{len(fetches)} shards were fetched, each at most {max(fetches)} times")
    for name, losses in (("streamed", streamed), ("window of 32", wide), ("another seed", second)):
        print(
            f"{name}: the loss differs from the local run's by {np.sqrt(np.mean((losses - first) ** 2)):.4f} (RMS)"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["CODETUNE_CACHE"] = f"{temporary}/cache"
        main(Path(temporary))
