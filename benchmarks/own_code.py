"""What the defaults keep and drop of some checkouts, for a reader to judge: python -m benchmarks.own_code CHECKOUT ...

Files are grouped by folder and type. Each group's share is of the bytes that were kept.
"""

import sys
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.preprocessing import codetune
from benchmarks.timing import OUT

SHARE_TO_OPEN = 0.1  # A folder with more is shown by its parts.
SHARE_TO_SHOW = 0.003
NOT_TEXT = ("binary", "lock_file", "empty", "link")


def groups(sizes, total, depth=0):
    """Yield the bytes and the name of each group of files."""
    parts = defaultdict(dict)
    for path, size in sizes.items():
        *folders, name = path.split("/")
        last = f"{folders[depth]}/" if len(folders) > depth else f"*{Path(name).suffix}"
        parts["/".join([*folders[:depth], last])][path] = size
    for name, files in parts.items():
        size = sum(files.values())
        if name.endswith("/") and size > SHARE_TO_OPEN * total:
            yield from groups(files, total, depth + 1)
        else:
            yield size, f"{name} ({len(files)})" if len(files) > 1 else next(iter(files))


def show(checkout):
    codetune(checkout)
    fates = defaultdict(dict)
    for row in pq.read_table(OUT / "documents").to_pylist():
        if row["dropped"] not in NOT_TEXT:
            fates[row["dropped"] or "kept"][row["location"]] = (checkout / row["location"]).stat().st_size
    kept = sum(fates["kept"].values())
    print(f"\n{checkout.name}: {kept:,} bytes are kept.")
    for fate, sizes in fates.items():
        largest = sorted(groups(sizes, max(sum(sizes.values()), kept)), reverse=True)
        shown = [f"{name} {size / kept:.1%}" for size, name in largest if size > SHARE_TO_SHOW * kept]
        print(f"  {fate} {sum(sizes.values()) / kept:.1%}: {'; '.join(shown)}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        show(Path(name))
