import functools
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

# No test may leave this machine. Those that need a Hub get a stand-in on loopback.
os.environ.update(HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
# Many processes start, and none should compile the source again or try out the C++ compiler.
os.environ.update(PYTHONDONTWRITEBYTECODE="", TORCHINDUCTOR_VEC_ISA_OK="1")

import fastokens
import pytest

from codetune import cli
from codetune.train.distributed import ranks
from tests import tiny
from tests.forked import ForkedRank

COMMAND = str(Path(sys.executable).with_name("codetune"))


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *words, code=1):
        """The command failed with a short message that holds each of `words`."""
        assert self.code == code, self.err
        message = self.err[self.err.rindex("Error:") :]
        assert "Traceback" not in self.err
        assert "--debug" not in message, message
        assert all(str(word) in message for word in words), message


def thorough(*values):
    """A case of a sweep that only `make thorough` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def run_process(*arguments, env=None, input=None, command=(COMMAND,)):
    done = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        input=input,
        timeout=600,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CODETUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True, scope="session")
def _quick_small_runs():
    """A third of a small run's time would go to loading the same tokenizer again, and to waiting for the disk."""
    load = functools.lru_cache(4)(fastokens.Tokenizer.from_json_str)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_json_str=load))
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def _quick_collections():
    """The Trainer collects garbage several times in a run, and would search all that torch has imported each time."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _forked_ranks(request, monkeypatch):
    if "gpu" not in request.keywords:  # CUDA does not survive a fork.
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        monkeypatch.setattr(ranks, "subprocess", SimpleNamespace(Popen=ForkedRank))


@pytest.fixture
def codetune(capsys, monkeypatch):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["codetune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return Outcome(exit_.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return tiny.save_tokenizer(tmp_path_factory.mktemp("tokenizer"), tiny.byte_level())


@pytest.fixture(scope="session")
def model(tmp_path_factory, tokenizer):
    return tiny.save_model(tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture
def attempt(codetune, tokenizer):
    """Runs `preprocess` into out/, on a source or on a list of texts or records."""

    def run(source, *flags, out="out"):
        if isinstance(source, list):
            source = tiny.write_jsonl("corpus.jsonl", source)
        return codetune("preprocess", "--dataset", source, "--out", out, "--model", tokenizer, *flags)

    return run


@pytest.fixture
def prepare(attempt):
    def run(source, *flags, out="out"):
        attempt(source, "--overwrite", *flags, out=out).ok()
        return tiny.Folder(out)

    return run


@pytest.fixture
def small_units(monkeypatch):
    """Cuts a small source into many units, as a large one would be."""
    from codetune import sources

    for name, module in list(sys.modules.items()):
        if name.startswith(sources.__name__) and hasattr(module, "UNIT_BYTES"):
            monkeypatch.setattr(module, "UNIT_BYTES", 4096)


@pytest.fixture(scope="session")
def make_shards(tmp_path_factory, model):
    from codetune.preprocess import PreprocessSettings, preprocess

    def make(records, **settings):
        folder = tmp_path_factory.mktemp("shards")
        source = tiny.write_jsonl(folder / "corpus.jsonl", records)
        settings = {"model": str(model), "seq_length": 64, "validation_size": 3} | settings
        preprocess(PreprocessSettings(dataset=str(source), out=folder / "code", **settings))
        return tiny.Folder(folder / "code")

    return make


@pytest.fixture(scope="session")
def shards(make_shards):
    """SPy in rows of 64 tokens. Shared, so a test that changes it must copy it first."""
    return make_shards([tiny.program(number) for number in range(12)], spy=True)


@pytest.fixture(scope="session")
def learn(tmp_path_factory):
    """Trains the tiny model until it knows a small folder by heart."""
    from codetune.train import TrainSettings, train

    def run(folder, steps=150, **settings):
        settings = {"learning_rate": 1e-2, "batch_size": 4, "global_batch": 4, "precision": "fp32"} | settings
        out = tmp_path_factory.mktemp("run")
        return train(TrainSettings(shards=str(folder), out=out, max_steps=steps, **settings)).final

    return run


@pytest.fixture
def own_shards(shards):
    """A copy that a test may change."""
    return Path(shutil.copytree(shards, "mine"))


@pytest.fixture
def s3(monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ENDPOINT_URL": endpoint, "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    filesystem = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    filesystem.mkdir("team")
    yield filesystem
    filesystem.rm("team", recursive=True)
    server.stop()
    s3fs.S3FileSystem.clear_instance_cache()  # The next server has another port.


@pytest.fixture
def cluster():
    from distributed import LocalCluster

    quiet = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **quiet) as cluster:
        yield cluster
