"""Reads a remote folder through a cache of bounded size, which the ranks of a node share.

A node's first rank fetches ahead and evicts. Any rank fetches a shard that it finds missing, under that shard's lock,
so no rank has to trust another's timing.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.pool import ThreadPool
from typing import Any

from codetune import cache
from codetune.errors import CodetuneError
from codetune.network import retried
from codetune.shards.folder import FETCHING_THREADS, cache_lock
from codetune.shards.reader import MappedBatch, SplitReader
from codetune.shards.verify import check_shard
from codetune.train.data.inputs import Folder
from codetune.train.data.order import Order
from codetune.train.data.windows import slots_needed

log = logging.getLogger(__name__)

PAUSES = (0.05, 0.5, 3, 10, 30, 60, 120, 300)  # Seconds. A long run should outlast a short outage.
_LONG_PAUSE = 10  # The user is told of one that lasts this long.
_SECONDS_FOR_THE_TRIES = 120  # A silent server makes each of them long.

Mapped = tuple[list[int], list[MappedBatch]]


class StreamedReader(SplitReader):
    """The training rows of folder `number`, whose shards are fetched as `order` comes to them.

    A shard's place is its index in the sequence in which the run takes up shards. It is live while steps draw on it.
    Shard 0 was fetched before training, into another folder, and always stays.
    """

    def __init__(
        self,
        folder: Folder,
        number: int,
        order: Order,
        steps: int,
        keeps_cache: bool,
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Only a rank that `keeps_cache` fetches ahead and evicts. A signal may cut short a wait inside `waiting()`."""
        # These shards get a folder of their own, so that evicting one never takes a file from another command.
        super().__init__(folder.path / "streamed", folder.manifest, "train")
        (self._folder / "train").mkdir(parents=True, exist_ok=True)
        self._maps = {0: SplitReader(folder.path, folder.manifest, "train")._map(0)}
        self._remote = folder.place
        self._number = number
        self._order = order
        self._shuffle = order.windowed[number]
        last_draw = max(order.draws_before(steps, number) - 1, 0)
        self._end = self._shuffle.live_at(last_draw).stop  # The run needs no shard from this place on.
        self._keeps_cache = keeps_cache
        self._waiting = waiting
        self._live = range(0)
        self._mapped: Any = self._open  # SplitReader gets each shard through this.
        self._checked: set[int] = set()  # Shards whose files are known to be sound.
        self._asked = {0}  # Shards that need not be fetched ahead again.
        # Even an urgent fetch runs in a pool, so the main thread can take a signal. These pools do not delay an exit.
        self._ahead = ThreadPool(FETCHING_THREADS)
        self._urgent = ThreadPool(1)
        self._is_closed = threading.Event()

    def start_step(self, step: int) -> None:
        """Let go of the shards that are used up, and fetch the next. Every rank has read the earlier steps by now."""
        live = self._shuffle.live_at(self._order.draws_before(step, self._number))
        if live == self._live:
            return
        self._live = live
        in_use = {0, *map(self._shuffle.shard_at, live)}
        # A deleted shard keeps its disk space for as long as it is mapped.
        self._maps = {shard: mapped for shard, mapped in self._maps.items() if shard in in_use}
        if not self._keeps_cache:
            return
        slots = slots_needed(self._shuffle.window)
        places = range(live.start, min(live.start + slots, self._end))
        wanted = [self._shuffle.shard_at(place) for place in places]
        self._make_room(set(wanted), slots)
        for shard in wanted:
            if shard not in self._asked:
                self._asked.add(shard)
                self._ahead.apply_async(self._fetch_ahead, [shard])

    def close(self) -> None:
        self._is_closed.set()
        self._ahead.terminate()
        self._urgent.terminate()

    def _make_room(self, wanted: set[int], slots: int) -> None:
        """Evict just enough shards for the `wanted` ones to fit in `slots` files. The next epoch may use the rest."""
        present = {f"train/{file.name}" for file in (self._folder / "train").iterdir()}
        spare = [
            number
            for number, shard in enumerate(self._shards)
            if shard.path in present and number not in wanted
        ]
        needed = len(wanted - {0})  # Shard 0 takes no slot.
        surplus = max(len(spare) + needed - slots, 0)
        for number in spare[:surplus]:
            with self._waiting(), cache_lock(self._folder, self._shards[number].path):
                (self._folder / self._shards[number].path).unlink(missing_ok=True)
            self._asked.discard(number)
            self._checked.discard(number)

    def _fetch_ahead(self, shard: int) -> None:
        """Fetch a shard in the background. A failure is not reported, since the step that needs it tries again."""
        self._patiently(lambda: self._fetch_and_map(shard))

    def _open(self, shard: int) -> Mapped:
        """Return a shard's map, and wait for the shard to be fetched if it is not mapped yet."""
        if shard not in self._maps:
            with self._waiting():
                self._maps[shard] = self._urgent.apply(self._patiently, [lambda: self._fetch_and_map(shard)])
            self._checked.discard(shard)  # Another process may replace the file before it is next needed.
        return self._maps[shard]

    def _fetch_and_map(self, shard: int) -> Mapped:
        with cache_lock(self._folder, self._shards[shard].path):
            self._fetch(shard)
            return self._map(shard)

    def _fetch(self, number: int) -> None:
        """See to it that the cache has a shard whose checksum, layout and ids are right."""
        shard = self._shards[number]
        file = self._folder / shard.path
        if file.exists() and (number in self._checked or self._is_sound(number)):
            return
        for stale in self._folder.glob(f"{shard.path}.*"):  # Of a run that was killed.
            stale.unlink()
        with cache.naming_a_full_disk():
            self._remote.fetch(shard.path, (shard.sha256, shard.bytes), file)
        check_shard(self._folder, self._manifest, shard, fingerprint=False)
        self._checked.add(number)

    def _patiently(self, fetch: Callable[[], Mapped]) -> Mapped:
        """Call `fetch`, and retry after any CodetuneError, since even credentials may be renewed.

        `fetch` takes its own lock, so none is held during a pause.
        """
        deadline = time.monotonic() + sum(PAUSES) + _SECONDS_FOR_THE_TRIES

        def should_retry(error: BaseException) -> bool:
            return (
                isinstance(error, CodetuneError)
                and not self._is_closed.is_set()
                and time.monotonic() < deadline
            )

        def wait(error: Exception, pause: float) -> None:
            if pause >= _LONG_PAUSE:
                log.warning("%s Trying again in %d s.", error, pause)
            self._is_closed.wait(pause)

        return retried(fetch, should_retry, PAUSES, wait)

    def _is_sound(self, number: int) -> bool:
        try:
            check_shard(self._folder, self._manifest, self._shards[number], fingerprint=False)
        except CodetuneError:
            return False
        self._checked.add(number)
        return True
