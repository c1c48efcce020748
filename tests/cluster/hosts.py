"""Several hosts on one machine, as network namespaces. Nothing outside them can reach their servers."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

BUILD = Path(__file__).parents[2] / "build/cluster"
ADDRESSES = {"head": "10.37.0.1", "node1": "10.37.0.11", "node2": "10.37.0.12", "node3": "10.37.0.13"}
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://head:8333",
    "MLFLOW_TRACKING_URI": "http://head:5000",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "GLOO_SOCKET_IFNAME": "eth0",
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def wait_until(is_true, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := is_true()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}"
        time.sleep(0.5)
    return result


class Hosts:
    """Each has its own name, its own address and its own empty /mnt, which is its only disk for data."""

    def __init__(self, folder):
        self.folder = folder
        self._prefix = f"codetune{os.getpid()}-"
        self.variables = {
            name: value for name, value in os.environ.items() if not self._is_foreign(name)
        } | VARIABLES
        (folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        )

    @staticmethod
    def _is_foreign(variable):
        return variable.startswith(("AWS_", "MLFLOW_", "SLURM_")) or variable.lower().endswith("_proxy")

    def __enter__(self):
        head = self._prefix + "head"
        for name, address in ADDRESSES.items():
            space = self._prefix + name
            (self.folder / name).mkdir()
            ip("netns", "add", space)
            if name == "head":
                ip("-n", head, "link", "add", "eth0", "type", "bridge")
            else:
                ip("-n", head, "link", "add", name, "type", "veth", "peer", "eth0", "netns", space)
                ip("-n", head, "link", "set", name, "master", "eth0", "up")
            ip("-n", space, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", space, "link", "set", "eth0", "up")
            ip("-n", space, "link", "set", "lo", "up")
        return self

    def __exit__(self, *_):
        for name in ADDRESSES:
            self.kill(name)
            subprocess.run(["ip", "netns", "delete", self._prefix + name], check=False)

    def processes(self, host):
        listing = subprocess.run(["ip", "netns", "pids", self._prefix + host], capture_output=True, text=True)
        return list(map(int, listing.stdout.split()))

    def kill(self, host):
        for process in self.processes(host):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    @contextmanager
    def cut_off(self, host):
        ip("-n", self._prefix + "head", "link", "set", host, "down")
        try:
            yield
        finally:
            ip("-n", self._prefix + "head", "link", "set", host, "up")

    def start(self, host, *command, log, **variables):
        with (self.folder / f"{log}.log").open("ab") as file:
            environment = self.variables | variables
            return subprocess.Popen(self._on(host, command), env=environment, stdout=file, stderr=file)

    def attempt(self, host, *command):
        return subprocess.run(
            self._on(host, command), env=self.variables, capture_output=True, text=True, timeout=600
        )

    def run(self, host, *command):
        done = self.attempt(host, *command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def listens(self, port):
        return f":{port} " in self.run("head", "ss", "-ltn")

    def _on(self, host, command):
        setup = (
            f"hostname {host} && mount --bind {self.folder}/hosts /etc/hosts && "
            f"mount --bind {self.folder / host} /mnt && cd /mnt && "
            'export TMPDIR=/mnt CODETUNE_CACHE=/mnt/cache && exec "$@"'
        )
        return [
            "ip",
            "netns",
            "exec",
            self._prefix + host,
            "unshare",
            "--uts",
            "sh",
            "-c",
            setup,
            "-",
            *map(str, command),
        ]
