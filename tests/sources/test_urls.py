"""Sources behind a URL, with the real clients against servers on loopback."""

import functools
import gzip
import json
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetune import CodetuneError
from codetune.network import redact_url
from codetune.sources.streams import RemoteFile
from tests import tiny

TEXTS = [tiny.program(number) for number in range(8)]


class Handler(SimpleHTTPRequestHandler):
    """Serves no ranges."""

    def send_head(self):
        return self.send_error(self.server.failures.pop()) if self.server.failures else super().send_head()

    def copyfile(self, source, target):
        data = source.read()
        if self.path in self.server.dropped:
            return target.write(data)
        self.server.dropped.add(self.path)
        self.server.after_drop()
        return target.write(data[: len(data) // 2])


@pytest.fixture
def web(monkeypatch):
    """A server of the current folder that breaks off the first download of each file."""
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=Path.cwd())) as server:
        server.url = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        server.failures, server.dropped, server.pauses, server.after_drop = [], set(), [], lambda: None
        monkeypatch.setattr("codetune.network.sleep", server.pauses.append)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_dropped_connection_and_a_short_outage_lose_nothing(prepare, attempt, web):
    Path("a.jsonl.gz").write_bytes(gzip.compress(Path(tiny.write_jsonl("a.jsonl", TEXTS)).read_bytes()))
    pq.write_table(pa.table({"content": ["x = 1"]}), "b.parquet")
    web.after_drop = lambda: web.failures.extend([503, 503, 429, 429])  # fsspec tries HEAD, then GET.
    folder = prepare(f"{web.url}/a.jsonl.gz?token=hunter2,{web.url}/b.parquet", "--no-spy")
    assert folder.texts() == [*TEXTS, "x = 1"]
    assert web.pauses[:3] == [1, 100, 10]
    missing = attempt(f"{web.url}/c.csv")
    missing.refused("c.csv", "404")
    assert "hunter2" not in missing.err + repr(folder.files()) + repr(folder.ledger)


def test_a_file_that_is_replaced_is_never_spliced_or_taken_for_the_old_one(prepare, attempt, web):
    tiny.write_jsonl("a.jsonl", TEXTS)
    web.after_drop = lambda: os.utime("a.jsonl", (0, 0))
    attempt(f"{web.url}/a.jsonl").refused("a.jsonl", "changed while")
    prepare(f"{web.url}/a.jsonl")
    os.utime("a.jsonl", (99, 99))
    attempt(f"{web.url}/a.jsonl").refused("other source data")


def test_a_workers_error_does_not_carry_the_request_and_its_token(web):
    web.failures = [403]
    with pytest.raises(CodetuneError, match=r"403.*credentials") as caught:
        RemoteFile(f"{web.url}/a", "a", 9, ()).read(1)
    assert (caught.value.__cause__, caught.value.__context__, web.pauses) == (None, None, [])


@pytest.mark.slow
def test_a_source_may_lie_on_s3(prepare, s3):
    s3.pipe(
        {"team/raw/a.jsonl": b'{"code": "a"}', "team/raw/b.csv": b"code\nb\n", "team/raw/notes.txt": b"c"}
    )
    assert prepare("s3://team/raw", "--no-spy").texts() == ["a", "b"]
    assert prepare("s3://team/raw/*.csv", "--no-spy").texts() == ["b"]


@pytest.mark.slow
def test_only_the_training_split_of_a_remote_folder_is_trained_on(prepare, s3):
    names = ["train", "test", ".trash/old"]
    s3.pipe({f"team/raw/{name}.jsonl": json.dumps({"code": name}).encode() for name in names})
    s3.pipe({"team/raw/state.json": b'{"code": "notes"}', "team/raw/cache-0123456789abcdef.arrow": b"stale"})
    assert prepare("s3://team/raw", "--no-spy").texts() == ["train"]
    assert prepare("s3://team/raw", "--no-spy", "--split", "test").texts() == ["test"]


@pytest.mark.parametrize("secret", ["#access_token=S3", "?a=S3", ";jsessionid=S3", "#/a=S3/b", "#S3"])
def test_a_url_is_recorded_without_its_credentials(secret):
    assert redact_url(f"https://me:S3@host/a.jsonl{secret}") == "https://host/a.jsonl"
    assert redact_url("s3://team/c#/v;a.jsonl") == "s3://team/c#/v;a.jsonl"


@pytest.mark.slow
def test_missing_aws_credentials_are_named(attempt, codetune, s3, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "none")
    attempt("s3://team/a.jsonl").refused("aws configure")
    codetune("verify", "s3://team/shards").refused("aws configure")
