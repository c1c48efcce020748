"""Decides which folders are streamed, and how many of their shards the cache must hold."""

from codetune.errors import CodetuneError
from codetune.train.data.inputs import Folder
from codetune.train.data.shuffles import FIRST_SHARDS
from codetune.units import size_text

# It must not depend on the free disk, since every node has to arrive at the same order.
_USUAL_WINDOW = 32
_SMALLEST_WINDOW = 4  # With fewer, training would follow the order of the source.


def choose_windows(folders: list[Folder], cache_size: int | None) -> list[int]:
    """Return how many shards of each folder are shuffled together. 0 stands for all, which are then fetched at once."""
    counts = [len(folder.manifest.splits["train"].shards) if folder.is_remote else 0 for folder in folders]
    windows = [_USUAL_WINDOW if count > FIRST_SHARDS else 0 for count in counts]
    if cache_size is None or cache_needed(folders, windows) <= cache_size:
        return windows
    for window in reversed(range(_SMALLEST_WINDOW, _USUAL_WINDOW + 1)):
        windows = [window if count > slots_needed(window) else 0 for count in counts]
        if cache_needed(folders, windows) <= cache_size:
            break
    return windows


def slots_needed(window: int) -> int:
    """Return the shards to hold: the window, and as many ahead as the next epoch starts with."""
    return window + min(window, FIRST_SHARDS)


def cache_needed(folders: list[Folder], windows: list[int]) -> int:
    return sum(
        _bytes_with(folder, slots_needed(window)) for folder, window in zip(folders, windows, strict=True)
    )


def share_out(folders: list[Folder], windows: list[int], cache_size: int, is_given: bool) -> list[int]:
    """Return how many shards of each streamed folder the cache holds, or refuse a cache that is too small."""
    needed = cache_needed(folders, windows)
    if needed > cache_size:
        cure = (
            "Raise --cache-size" if is_given else "Set CODETUNE_CACHE to a larger disk, or pass --cache-size"
        )
        enough = size_text(1.01 * needed)  # Even if it is rounded down, a user can pass it as it stands.
        raise CodetuneError(
            f"The order of this run needs a cache of {enough}, and has {size_text(cache_size)}. {cure}."
        )
    streamed = [
        folder for folder, window in zip(folders, windows, strict=True) if window and folder.is_remote
    ]
    spare = (cache_size - needed) // max(sum(map(_largest_shard, streamed)), 1)
    return [slots_needed(window) + spare for window in windows]


def _bytes_with(folder: Folder, slots: int) -> int:
    """Return a folder's bytes in the cache. Its validation and its first shard, which the probe reads, always stay."""
    if not folder.is_remote:
        return 0
    manifest = folder.manifest
    if not slots:
        return manifest.shard_bytes
    staying = [*manifest.splits["validation"].shards, manifest.splits["train"].shards[0]]
    return min(sum(shard.bytes for shard in staying) + slots * _largest_shard(folder), manifest.shard_bytes)


def _largest_shard(folder: Folder) -> int:
    return max(shard.bytes for shard in folder.manifest.splits["train"].shards)
