"""--previous beside a full run, on ten times the corpus with 2% of the files changed: python -m benchmarks.weekly"""

import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import corpus
from benchmarks.timing import OUT, run


def weeks():
    """Each copy is a set of repositories of its own."""
    chance, folders = random.Random(0), [corpus.WORK / f"week-{number}" for number in (1, 2)]
    for path in sorted(corpus.parquet(copies=10).iterdir()):
        first = [row | {"repo": f"{path.stem}/{row['repo']}"} for row in pq.read_table(path).to_pylist()]
        second = [
            row | {"content": row["content"] + "\nchanged = 1\n" * (chance.random() < 0.02)} for row in first
        ]
        for folder, rows in zip(folders, (first, second), strict=True):
            folder.mkdir(exist_ok=True)
            pq.write_table(pa.Table.from_pylist(rows), folder / path.name, row_group_size=200)
    return folders


def main():
    first, second = weeks()
    command, earlier = ("codetune", "preprocess", "--out", OUT, "--workers", 2), corpus.WORK / "earlier"
    for dedup in ("exact", "near"):
        full = run(*command, "--dataset", first, "--spy", "--dedup", dedup)
        shutil.rmtree(earlier, ignore_errors=True)
        OUT.rename(earlier)
        print(f"A full run with --dedup {dedup}: {full.seconds:.1f} s")
        update = run(*command, "--dataset", second, "--previous", earlier)
        documents = json.loads((OUT / "manifest.json").read_text())["documents"]
        print(
            f"--dedup {dedup}: {update.seconds:.1f} s, {update.seconds / full.seconds:.0%} of it, {documents}"
        )


if __name__ == "__main__":
    main()
