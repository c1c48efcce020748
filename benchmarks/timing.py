"""Runs a command as a user would, and measures it from outside."""

import contextlib
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.corpus import WORK

OUT = WORK / "out"


@dataclass
class Measured:
    seconds: float
    memory: int  # The peak of the largest process.
    disk: int  # The peak of OUT.
    output: str


def run(*arguments, watch_disk=False):
    """`python -m` with these arguments, which may write into OUT."""
    shutil.rmtree(OUT, ignore_errors=True)
    WORK.mkdir(exist_ok=True)
    memory = disk = 0
    with (WORK / "output").open("w+") as output:
        started = time.monotonic()
        process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=output, stderr=output)
        while True:
            with contextlib.suppress(psutil.Error, OSError):
                memory = max(
                    memory,
                    *map(_peak_memory, [process, *psutil.Process(process.pid).children(recursive=True)]),
                )
                disk = max(disk, size_of(OUT)) if watch_disk else 0
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
                break
        seconds = time.monotonic() - started
        output.seek(0)
        if process.returncode:
            sys.exit(output.read()[-3000:])
        return Measured(seconds, memory, disk, output.read())


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _peak_memory(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)
