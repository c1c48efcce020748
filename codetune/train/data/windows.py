"""Decides which remote folders are streamed, and how many of their shards the cache must hold."""

import shutil

from codetune import cache
from codetune.errors import CodetuneError
from codetune.train.data.inputs import Folder
from codetune.train.data.shuffles import FIRST_SHARDS
from codetune.units import size_text

_LARGEST_WINDOW = 128
_SMALLEST_USUAL_WINDOW = 64  # Without --cache-size, the cache grows to hold this many.
_SMALLEST_WINDOW = 4  # With fewer, training would follow the order of the source.


def choose_windows(folders: list[Folder], cache_size: int | None) -> list[int]:
    """Return how many shards of each folder are shuffled together: the most that fit the cache, else the minimum.

    A window of 0 means that the folder is not streamed: it is local, or is fetched whole and shuffled as a local one.
    """
    counts = [len(folder.manifest.splits["train"].shards) if folder.is_remote else 0 for folder in folders]
    smallest = _SMALLEST_WINDOW if cache_size else _SMALLEST_USUAL_WINDOW
    room = cache_size or cache.USUAL_SIZE
    windows = [0] * len(folders)
    for window in reversed(range(smallest, _LARGEST_WINDOW + 1)):
        if cache_needed(folders, windows) <= room:
            break
        windows = [window if count > slots_needed(window) else 0 for count in counts]
    return windows


def slots_needed(window: int) -> int:
    """Return how many shards the cache holds: the window, and as many ahead as the next epoch starts with."""
    return window + min(window, FIRST_SHARDS)


def cache_needed(folders: list[Folder], windows: list[int]) -> int:
    return sum(
        _bytes_with(folder, slots_needed(window)) for folder, window in zip(folders, windows, strict=True)
    )


def make_room(folders: list[Folder], windows: list[int], cache_size: int | None, may_evict: bool) -> None:
    """Refuse a --cache-size that is too small. With `may_evict`, also evict what other runs left, and check the disk.

    `windows` has how many shards of each folder are shuffled together, or 0 if the folder is fetched whole.
    """
    needed = cache_needed(folders, windows)
    if not needed:
        return
    enough = size_text(1.01 * needed)  # 1% more, so that the rounded figure suffices as --cache-size.
    if cache_size and needed > cache_size:
        raise CodetuneError(
            f"The order of this run needs a cache of {enough}, and has {size_text(cache_size)}. Raise --cache-size."
        )
    if not may_evict:
        return
    room = cache_size or cache.USUAL_SIZE
    cache.evict(keeping=max(room - needed, 0))
    missing = needed - sum(cache.size_of(folder.path) for folder in folders if folder.is_remote)
    if missing > shutil.disk_usage(cache.root()).free:
        cache.evict(keeping=0)
    free = shutil.disk_usage(cache.root()).free
    if missing > free:
        raise CodetuneError(
            f"This run needs a cache of {enough} in {cache.root()}, which has {size_text(free)} free. "
            "Set CODETUNE_CACHE to a larger disk, or start with a lower --cache-size."
        )


def _bytes_with(folder: Folder, slots: int) -> int:
    """Return a folder's bytes in a cache that holds `slots` of its training shards, or with 0 all of them."""
    if not folder.is_remote:
        return 0
    manifest = folder.manifest
    if not slots:
        return manifest.shard_bytes
    # These are never evicted, and take no slot. The trial passes before training read the first training shard.
    staying = [*manifest.splits["validation"].shards, manifest.splits["train"].shards[0]]
    return min(sum(shard.bytes for shard in staying) + slots * _largest_shard(folder), manifest.shard_bytes)


def _largest_shard(folder: Folder) -> int:
    return max(shard.bytes for shard in folder.manifest.splits["train"].shards)
