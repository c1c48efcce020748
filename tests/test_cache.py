"""The cache of remote folders and models, and what a store's errors are taken for."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from codetune import CodetuneError, cache
from codetune.network import explained
from codetune.shards import copy_folder, read_examples
from codetune.shards.folder import ShardFolder


def test_the_oldest_entries_go_but_none_that_is_in_use_or_foreign():
    names = [f"model-{number:016x}" for number in range(4)]
    for age, name in enumerate([*names, "theirs"]):
        Path("cache", name).mkdir(parents=True)
        Path("cache", name, "weights").write_bytes(bytes(100))
        os.utime(Path("cache", name), (1000 - age, 1000 - age))
    using = f"from codetune import cache; cache.entry('{names[3]}'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", using], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        cache.evict(keeping=150)
        assert {path.name for path in Path("cache").glob("[!.]*")} == {names[0], names[3], "theirs"}
        other.kill()
    cache.evict(keeping=0)
    assert [path.name for path in Path("cache").glob("[!.]*")] == ["theirs"]


def test_a_full_quota_names_the_cache(shards, monkeypatch):
    def full(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    copy_folder(shards, "memory://quota")
    monkeypatch.setattr(ShardFolder, "fetch", full)
    with pytest.raises(CodetuneError, match=f"{Path('cache').absolute()} is full .*CODETUNE_CACHE"):
        read_examples("memory://quota", 1)


class HttpError(Exception):
    """As gcsfs has it."""

    code = 401


@pytest.mark.parametrize("error", [HttpError(), OSError("Forbidden: b/team/o\nNo access.")])
def test_googles_refusals_are_no_network_faults(error):
    assert "your credentials" in str(explained("the bucket", error))
