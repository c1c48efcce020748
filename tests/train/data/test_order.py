import json
import sys
from collections import Counter

import numpy as np
import pytest

from codetune.train.data.order import Order, draws_per_epoch
from codetune.train.data.shuffles import WindowedShuffle, permute
from tests.conftest import run_process


def pairs(order, first, count):
    return [pair for step in range(first, first + count) for pair in order.steps(step, 1)[0]]


@pytest.mark.parametrize("size", [1, 2, 7, 256, 1000, 70_001])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, "key")) == list(range(size))


def test_the_shuffle_mixes_and_reaches_beyond_32_bits():
    positions = np.arange(5000)
    shuffled = permute(positions, 5000, "a")
    for other in (positions, permute(positions, 5000, "b"), np.roll(shuffled, 1)):
        assert abs(np.corrcoef(shuffled, other)[0, 1]) < 0.05
    assert 2**39 < permute(positions, 2**40, "a").max() < 2**40


def test_an_epoch_has_each_row_once_in_a_new_order():
    order = Order([10, 7], [10, 7], global_batch=4, seed=0)
    first, second = pairs(order, 0, 5), pairs(order, 5, 5)
    assert sorted(first) == sorted(second) == [(0, row) for row in range(10)] + [(1, row) for row in range(7)]
    assert first != second
    assert [pair for step in order.steps(2, 99) for pair in step] == first[8:]


@pytest.mark.slow
def test_weights_are_shares_of_tokens_and_no_row_repeats_early():
    rows, tokens = [1000, 100], [100_000, 2500]
    order = Order(rows, draws_per_epoch(rows, tokens, [1, 3]), global_batch=64, seed=0)
    seen = Counter(pairs(order, 0, 3 * order.steps_per_epoch))
    drawn = [sum(n for (own, _), n in seen.items() if own == f) * tokens[f] / rows[f] for f in (0, 1)]
    assert drawn[1] / sum(drawn) == pytest.approx(0.75, abs=0.005)
    for folder in (0, 1):
        counts = [seen[folder, row] for row in range(rows[folder])]
        assert max(counts) - min(counts) <= 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_epoch_over_2000_shards_with_128_descriptors(make_shards):
    data = make_shards([f"value = {number}\n" for number in range(2003)], shard_size=1, spy=False)
    assert len(data.shards["train"]) == 2000
    script = f"""
import itertools, json, pathlib, re, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
from codetune.shards import manifest, reader, verify
from codetune.train.data import batches
from codetune.train.data import order
folder = pathlib.Path({str(data)!r})
listed = manifest.read_manifest(folder)
assert not verify.damaged_shards(folder, listed, id)
anonymous = lambda: int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])
before, rows = anonymous(), reader.SplitReader(folder, listed, "train")
loader = batches.Loader(1, 0, 1, False).training([rows], order.Order([2000], [2000], 8, 0), 0)
seen = [batch.tokens.tolist() for batch in itertools.islice(loader, 2000)]
print(json.dumps([seen, open("/proc/self/maps").read().count(".arrow"), anonymous() - before]))
"""
    seen, maps, kilobytes = json.loads(run_process("-c", script, command=[sys.executable]).ok().out)
    assert sorted(seen) == sorted(row["input_ids"] for row in data.rows())
    assert maps <= 1024
    assert kilobytes < 30_000


@pytest.mark.slow
@pytest.mark.parametrize(("count", "window"), [(2, 1), (9, 2), (20, 12), (5, 32), (60, 8)])
def test_a_windowed_shuffle_has_each_row_once_and_needs_only_its_window(count, window):
    sizes = np.random.default_rng(count).integers(1, 90, count).tolist()
    shuffle = WindowedShuffle(sizes, window, "key")
    order = Order([sum(sizes), 30], [sum(sizes) * 3 // 2, 30], 4, 0, {0: shuffle})
    steps = [order.steps(step, 1)[0] for step in range(2 * order.steps_per_epoch)]
    assert order.steps(3, 5) == steps[3:8]
    rows = [row for step in steps for folder, row in step if folder == 0]
    first, second = rows[: sum(sizes)], rows[sum(sizes) : 2 * sum(sizes)]
    assert sorted(first) == sorted(second) == list(range(sum(sizes)))
    assert first != second
    assert order.draws_before(len(steps) - 3, 0) == sum(
        folder == 0 for step in steps[:-3] for folder, _ in step
    )
    for draw, shard in enumerate(np.searchsorted(np.cumsum(sizes), rows, side="right")):
        live = shuffle.live_at(draw)
        assert shard in map(shuffle.shard_at, live)
        assert len(live) <= window


def test_each_stretch_of_a_windowed_shuffle_mixes_many_shards():
    rows = WindowedShuffle([1000] * 100, 32, "key").rows(0, np.arange(100_000))
    assert min(len(set(stretch // 1000)) for stretch in rows.reshape(-1, 100)) >= 7
    assert abs(np.corrcoef(rows[:-1] % 1000, rows[1:] % 1000)[0, 1]) < 0.02


def test_every_window_covers_the_source_evenly():
    shards = WindowedShuffle([10] * 230, 13, "key").shards(0)
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(shards, 13))
    assert np.diff(windows).max() < 2 * 230 / 13
