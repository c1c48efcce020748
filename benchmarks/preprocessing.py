"""Preprocessing beside its peers, whole processes with two workers: python -m benchmarks.preprocessing [PART ...]

The parts are speed, qwen, scripts, models, memory, near, plan and scale. All but the last run by default.
"""

import statistics
import sys

from benchmarks import corpus
from benchmarks.timing import OUT, run, size_of

ROUNDS = 3


def codetune(source, *flags, model=corpus.SMOLLM2, watch_disk=False):
    arguments = ("--dataset", source, "--out", OUT, "--model", model, "--workers", 2, *flags)
    return run("codetune", "preprocess", *arguments, watch_disk=watch_disk)


def peer(way, source, *more, model=corpus.SMOLLM2):
    return run("benchmarks.peers", way, source, model, *more)


def show(name, measured, baseline, note=""):
    print(
        f"{name:<34}{measured.seconds:7.1f} s{baseline.seconds / measured.seconds:6.1f}x  {note}", flush=True
    )
    return measured


def speed(model=corpus.SMOLLM2):
    """The ways take turns, so that a slow spell of the machine hits them alike."""
    source = corpus.parquet(copies=10)
    seconds = {"datatrove": [], "--no-spy": [], "--spy": []}
    for _ in range(ROUNDS):
        seconds["datatrove"].append(peer("datatrove", source, model=model).seconds)
        for flag in ("--no-spy", "--spy"):
            seconds[flag].append(codetune(source, flag, model=model).seconds)
    for name, times in seconds.items():
        ratio = statistics.median(seconds["datatrove"]) / statistics.median(times)
        print(f"{name:<12}{ratio:5.1f}x  " + ", ".join(f"{time:.1f} s" for time in sorted(times)), flush=True)


def qwen():
    speed(corpus.with_qwens_pattern())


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
    for part in sys.argv[1:] or ["speed", "qwen", "scripts", "models", "memory", "near", "plan"]:
        globals()[part]()
