"""The plan phase on as many synthetic records as The Stack's Python has.

python -m benchmarks.planning exact|near, or `previous` for the index of a folder with that many documents.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from codetune.files import sha256_of
from codetune.preprocess.dedup.minhash import SIGNATURE
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.phases.plan import TRAIN, Planner
from codetune.preprocess.previous.indexing import index_previous
from codetune.preprocess.previous.inheriting import Previous
from codetune.preprocess.recipe import Recipe
from codetune.progress import ignore_progress
from codetune.shards.folder import ShardFolder
from codetune.shards.ledger import LEDGER, ledger_path, write_ledger
from codetune.shards.manifest import Manifest, Split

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
    return pa.table(
        columns
        | {
            "sampled": np.ones(UNIT, bool),
            "is_code": np.ones(UNIT, bool),
            "dropped": pa.nulls(UNIT, pa.string()),
        }
    )


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def write_folder(folder, count, part=20_000):
    """Only a ledger, of source files, which have one more name than records have."""
    chance, files = np.random.default_rng(0), {}
    for number in range(count // part):
        ids = range(number * part, (number + 1) * part)
        paths = [f"package/module_{n}.py" for n in ids]
        columns = {"id": ids, "source_bytes": ids, "characters": ids, "path": paths, "location": paths}
        columns |= {
            "repo": [f"owner/{n // 9}" for n in ids],
            "source": ["src"] * part,
            "split": ["train"] * part,
        }
        columns |= {"content_hash": chance.bytes(32 * part).hex(" ", 32).split()}
        table = pa.table({name: columns.get(name, [None] * part) for name in LEDGER.names}, LEDGER)
        write_ledger(folder / ledger_path(number), table)
        files[ledger_path(number)] = sha256_of(folder / ledger_path(number))
    return ShardFolder(str(folder)), Manifest.model_construct(
        files=files, splits={"validation": Split.model_construct(documents=0)}
    )


def previous(count="13000000"):
    with tempfile.TemporaryDirectory() as temporary:
        folder, settings = write_folder(Path(temporary), int(count)), Recipe.of({})
        before, started = peak(), time.monotonic()
        known = index_previous(
            [Previous(*folder, None)], settings, [], Workers(None, lambda: 1), ignore_progress
        )
    seconds, each = time.monotonic() - started, (peak() - before) / int(count)
    print(
        f"previous: {seconds:.0f} s, {each:.0f} bytes each at the peak, {known.keys.nbytes / int(count):.0f} after it"
    )


def main(dedup, count="13000000"):
    chance, settings = np.random.default_rng(0), Recipe.of({"dedup": dedup, "validation_files": 10})
    planner, seconds = Planner(settings), 0.0
    records(chance, dedup)
    before = peak()
    for _ in range(int(count) // UNIT):
        unit, started = records(chance, dedup), time.monotonic()
        planner.add(unit, held_out=False)
        seconds += time.monotonic() - started
    started = time.monotonic()
    shards = len(list(planner.finish().windows(TRAIN, settings.packing.shard_size)))
    seconds, each = seconds + time.monotonic() - started, (peak() - before) / int(count)
    print(
        f"{dedup}: {int(count):,} records in {shards:,} shards, {seconds:.0f} s, {each:.0f} bytes each at the peak"
    )


if __name__ == "__main__":
    previous(*sys.argv[2:]) if sys.argv[1] == "previous" else main(*sys.argv[1:])
