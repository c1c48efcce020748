"""Preprocessing beside its peers, whole processes with two workers: python -m benchmarks.preprocessing [PART ...]

The parts are speed, scripts, models, memory, near, plan and scale. All but the last run by default.
"""

import sys

from benchmarks import corpus
from benchmarks.timing import OUT, run, size_of

STEPS = "read+hash+filters+secrets+tokenize+pack, write"


def codetune(source, *flags, model=corpus.SMOLLM2, workers=2, watch_disk=False):
    arguments = ("--dataset", source, "--out", OUT, "--model", model, "--workers", workers, *flags)
    return run("codetune", "preprocess", *arguments, watch_disk=watch_disk)


def peer(way, source, *more, model=corpus.SMOLLM2):
    return run("benchmarks.peers", way, source, model, *more)


def show(name, measured, baseline, note=""):
    print(
        f"{name:<34}{measured.seconds:7.1f} s{baseline.seconds / measured.seconds:6.1f}x  {note}", flush=True
    )
    return measured


def speed():
    source = corpus.parquet(copies=10)
    baseline = peer("datatrove", source)
    show("datatrove, only tokenizing", baseline, baseline)
    for name, flags, steps in (("--no-spy", ["--no-spy"], STEPS), ("with SPy", ["--spy"], STEPS + "+SPy")):
        whole = show(f"codetune {name}", codetune(source, *flags), baseline)
        bare = peer("bare", source, steps)
        excess = f"the whole takes {whole.seconds / bare.seconds - 1:.0%} longer"
        show("  its steps run bare", bare, baseline, f"{excess}; {bare.output.splitlines()[-1]}")
        alone = codetune(source, *flags, workers=1)
        show("  one worker", alone, baseline, f"two are {alone.seconds / whole.seconds:.2f}x as fast")
    show("the limit: read and tokenize", peer("bare", source, "read+tokenize"), baseline)


def scripts():
    source = corpus.parquet(copies=10)
    baseline = peer("datatrove", source)
    show("datasets.map, beside datatrove", peer("datasets_map", source), baseline)


def models():
    source = corpus.parquet(copies=10)
    for name, model in list(corpus.MODELS.items())[1:]:
        baseline = peer("datatrove", source, model=model)
        show(f"{name}: datatrove", baseline, baseline)
        show(f"{name}: codetune --no-spy", codetune(source, "--no-spy", model=model), baseline)
        show(f"{name}: codetune with SPy", codetune(source, "--spy", model=model), baseline)


def memory():
    for copies in (1, 10):
        measured = codetune(corpus.parquet(copies=copies), watch_disk=True)
        sizes = f"{measured.disk / 1e6:.0f} MB of disk at the peak, {size_of(OUT) / 1e6:.0f} MB at the end"
        print(
            f"{copies}x the corpus: {measured.memory / 1e6:.0f} MB in the largest process; {sizes}",
            flush=True,
        )


def scale():
    for copies in (13, 130):
        measured = codetune(corpus.parquet(copies=copies), "--no-spy", watch_disk=True)
        sizes = f"{measured.disk / 1e6:.0f} MB of disk at the peak, {size_of(OUT) / 1e6:.0f} MB at the end"
        print(
            f"{copies}x: {measured.seconds:.0f} s, {measured.memory / 1e6:.0f} MB of memory, {sizes}",
            flush=True,
        )


def near():
    source = corpus.parquet(copies=10)
    baseline = peer("datatrove_minhash", source)
    show("datatrove's MinHash stages", baseline, baseline)
    show("codetune --dedup near, all of it", codetune(source, "--no-spy", "--dedup", "near"), baseline)


def plan():
    for dedup in ("exact", "near"):
        print(run("benchmarks.planning", dedup).output, end="", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "scripts", "models", "memory", "near", "plan"]:
        globals()[part]()
