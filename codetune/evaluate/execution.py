"""Runs a program that a model wrote. The limits stop accidents; they are no defence against malice."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

MEMORY_BYTES = 4 << 30
OUTPUT_BYTES = 1 << 20

# The mark is made only if the tests ran to their end, which a program that calls exit(0) does not achieve.
_RUNNER = f"""
import math, os, resource, sys, types
limits = {{"RLIMIT_AS": {MEMORY_BYTES}, "RLIMIT_FSIZE": {OUTPUT_BYTES}, "RLIMIT_CORE": 0}}
for name, limit in (limits | {{"RLIMIT_CPU": math.ceil(float(sys.argv[1])) + 1}}).items():
    try:
        resource.setrlimit(getattr(resource, name), (limit, limit))
    except ValueError:  # A lower one is in force, or this system has none.
        pass
mark = os.path.abspath("../passed")
module = sys.modules["program"] = types.ModuleType("program")  # dataclasses looks for it.
with open("../program.py", encoding="utf-8") as file:
    exec(compile(file.read(), "program.py", "exec"), vars(module))
os.mkdir(mark)
os._exit(0)
"""


def passes(program: str, seconds: float) -> bool:
    """Run a program in a process of its own, and tell whether it reached its end within `seconds`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "work").mkdir()
        (folder / "program.py").write_text(program, encoding="utf-8", errors="replace")
        with (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-I", "-c", _RUNNER, str(seconds)],
                cwd=folder / "work",
                env={"HOME": str(folder / "work"), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # And whatever it started.
            process.wait()
        return (folder / "passed").exists()
