"""Preprocessing and copying, between hosts that share nothing but a real S3 server."""

import json
import time

import pyarrow as pa
import pyarrow.parquet as pq

from tests import tiny
from tests.cluster.hosts import wait_until

FILES = 60
FLAGS = ("--shard-size", 200_000, "--no-spy", "--json")


def test_dask_goes_from_bucket_to_bucket_with_one_worker_killed_and_one_cut_off(hosts, bucket, stored_model):
    corpus = hosts.folder / "head/corpus"
    corpus.mkdir()
    for part in range(FILES):
        texts = [tiny.program(400 * part + number) for number in range(400)]
        pq.write_table(pa.table({"content": texts}), corpus / f"{part:02d}.parquet")
    bucket("s3.put('corpus', 'team/corpus', recursive=True)")
    preprocess = ("codetune", "preprocess", "--model", stored_model, *FLAGS)
    local = json.loads(hosts.run("head", *preprocess, "--dataset", "corpus", "--out", "local"))

    hosts.start("head", "dask", "scheduler", "--host", "head", "--no-dashboard", log="scheduler")
    wait_until(lambda: hosts.listens(8786), 60, "the scheduler")
    for node in ("node1", "node2", "node3"):
        hosts.start(node, "dask", "worker", "tcp://head:8786", "--nthreads", 1, "--no-dashboard", log=node)
    scheduler = hosts.folder / "scheduler.log"
    wait_until(lambda: scheduler.read_text().count("Register worker") >= 3, 90, "three workers")

    places = ("--dataset", "s3://team/corpus", "--out", "s3://team/shards", "--cluster", "tcp://head:8786")
    run = hosts.start("head", *preprocess, *places, log="preprocess")
    log = hosts.folder / "preprocess.log"
    is_begun = "lambda: s3.invalidate_cache() or s3.glob('team/shards/.codetune/*/units/3.records')"
    bucket(f"from tests.cluster.hosts import wait_until; wait_until({is_begun}, 120, 'the first units')")
    hosts.kill("node3")
    with hosts.cut_off("node2"):
        assert "manifest.json" not in bucket("print(s3.ls('team/shards'))"), "The faults came too late."
        time.sleep(40)
    assert run.wait(400) == 0, log.read_text()

    hosts.run("node1", "codetune", "verify", "s3://team/shards")
    remote = json.loads(hosts.run("node1", "codetune", "inspect", "s3://team/shards", "--json"))
    assert (remote["fingerprint"], remote["splits"]) == (local["fingerprint"], local["splits"])
    assert len(remote["splits"]["train"]["shards"]) > 3
    for node in ("node1", "node2"):
        hosts.kill(node)


def test_of_two_copies_to_one_place_one_arrives_whole(hosts, bucket, stored_model):
    copies = []
    for number, node in enumerate(("node1", "node2")):
        tiny.write_jsonl(
            hosts.folder / node / "own.jsonl", [tiny.program(99 * number + n) for n in range(99)]
        )
        flags = ("--dataset", "own.jsonl", "--out", "own", "--model", stored_model, "--shard-size", 1000)
        hosts.run(node, "codetune", "preprocess", *flags)
    for node in ("node1", "node2"):
        copies.append(hosts.start(node, "codetune", "copy", "own", "s3://team/contested", log=f"copy-{node}"))
    assert sorted(copy.wait(200) for copy in copies) == [0, 1]
    hosts.run("head", "codetune", "verify", "s3://team/contested")
