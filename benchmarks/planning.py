"""The plan phase on as many synthetic records as The Stack's Python has: python -m benchmarks.planning exact|near"""

import resource
import sys
import time

import numpy as np
import pyarrow as pa

from codetune.preprocess import PreprocessSettings
from codetune.preprocess.dedup.minhash import SIGNATURE
from codetune.preprocess.phases.plan import TRAIN, Planner

UNIT = 1000


def records(chance, dedup):
    """One in twenty is a copy, and with near dedup as many more are near copies."""
    keys = chance.integers(2**64, size=UNIT, dtype=np.uint64)
    keys[::20] = keys[1::20]
    columns = {
        "key": keys,
        "tokens": chance.integers(10, 4000, UNIT, np.uint32),
        "validation_draw": chance.random(UNIT),
    }
    if dedup == "near":
        signatures = np.frombuffer(chance.bytes(UNIT * SIGNATURE.itemsize), SIGNATURE).copy()
        signatures[2::20] = signatures[3::20]
        columns["signature"] = [signature.tobytes() for signature in signatures]
    return pa.table(columns | {"sampled": np.ones(UNIT, bool), "dropped": pa.nulls(UNIT, pa.string())})


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(dedup, count="13000000"):
    chance, settings = np.random.default_rng(0), PreprocessSettings(dataset=".", out=".", dedup=dedup)
    planner, seconds = Planner(settings), 0.0
    records(chance, dedup)
    before = peak()
    for _ in range(int(count) // UNIT):
        unit, started = records(chance, dedup), time.monotonic()
        planner.add(unit, held_out=False)
        seconds += time.monotonic() - started
    started = time.monotonic()
    shards = len(list(planner.finish().windows(TRAIN, settings.shard_size)))
    seconds, each = seconds + time.monotonic() - started, (peak() - before) / int(count)
    print(
        f"{dedup}: {int(count):,} records in {shards:,} shards, {seconds:.0f} s, {each:.0f} bytes each at the peak"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
