"""The index of a million lines: `python -m benchmarks.retrieval`. The peer is bm25s alone on the same windows."""

import random
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import bm25s

from benchmarks import corpus
from codetune.completion.file_encoder import RepositoryEncoder
from codetune.inference.generator import Generator
from codetune.models.files import find_model
from codetune.retrieval.checkout import Checkout
from codetune.retrieval.index import Indexing
from codetune.retrieval.windows import WINDOW


def main(folder: Path) -> None:
    for record in corpus.files():
        path = folder / record["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(record["content"])
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    lines = sum(text.count("\n") for text in corpus.texts())
    generator = Generator(find_model(corpus.SMOLLM2), False)
    indexing = Indexing(searches=True, encode=RepositoryEncoder(generator).encode)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.perf_counter()
    checkout = Checkout(folder, (), indexing)
    seconds = time.perf_counter() - started
    memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6
    print(f"{lines:,} lines: ready in {seconds:.1f} s, and the process has grown by {memory:.2f} GB")

    chance = random.Random(0)
    times = []
    for text in chance.choices(corpus.texts(), list(map(len, corpus.texts())), k=500):
        cursor = chance.randrange(len(text))
        prefix, suffix = text[:cursor][-10_000:], text[cursor:][:3000]
        started = time.perf_counter()
        checkout.index.search(prefix, checkout.index.edited_files(prefix, suffix, None))
        times.append(1000 * (time.perf_counter() - started))
    print(f"A query: median {statistics.median(times):.1f} ms, 95% within {sorted(times)[475]:.1f} ms")

    waits = []
    with checkout.followed():
        for number in range(10):
            time.sleep(chance.random())
            (folder / "saved.py").write_text(f"fresh_name_{number} = 1\nnext_line = 2\n")
            started = time.perf_counter()
            while not checkout.index.search(f"fresh_name_{number}\n", []):
                time.sleep(0.01)
            waits.append(time.perf_counter() - started)
    print(f"A saved file is found after {statistics.median(waits):.2f} s, at worst {max(waits):.2f} s")

    files = checkout.index.files.values()
    windows = [
        "\n".join(file.lines[start : start + WINDOW]) for file in files for start in file.window_starts()
    ]
    started = time.perf_counter()
    bm25s.BM25().index(bm25s.tokenize(windows, show_progress=False), show_progress=False)
    print(f"Indexing takes {seconds / (time.perf_counter() - started):.2f}x the time of bm25s alone")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
