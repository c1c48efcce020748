"""Starts ranks and commands from a process that has imported torch and DeepSpeed, which is most of a small run's time.

They are real processes all the same. A command in a process of its own starts its ranks as it does for users.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


class ForkedRank:
    """Stands for `subprocess.Popen` in ranks.py."""

    def __init__(self, command, env, pass_fds, stdout):
        with Connection(os.dup(pass_fds[0])) as connection:
            self._process = _CONTEXT.Process(target=_be_a_rank, args=(connection, env))
            self._process.start()
        self.terminate = self._process.terminate
        self.kill = self._process.kill

    def wait(self):
        self._process.join()
        return self._process.exitcode


def _be_a_rank(connection, environment):
    from codetune.train.distributed import rank

    os.environ.clear()
    os.environ.update(environment)
    os.dup2(2, 1)
    rank._be_a_rank(connection)


class ForkedCommand:
    """The command, for tests that send it signals."""

    def __init__(self, *arguments):
        reading, writing = os.pipe()
        self.stderr = os.fdopen(reading)
        with Connection(writing) as notes:
            self.process = _CONTEXT.Process(target=_be_the_command, args=(arguments, dict(os.environ), notes))
            self.process.start()

    def send(self, number):
        os.kill(self.process.pid, number)

    def outcome(self):
        """Wait until it and its ranks, which hold the same pipe, are gone. Return its status and its notes."""
        with self.stderr:  # Through `cat`, the reading has a time limit.
            notes = subprocess.check_output(["cat"], stdin=self.stderr, text=True, timeout=60)
        self.process.join()
        return self.process.exitcode, notes


def _be_the_command(arguments, environment, notes):
    from codetune import cli

    os.environ.clear()
    os.environ.update(environment)
    os.dup2(notes.fileno(), 2)
    # A shell's background job starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["codetune", *map(str, arguments)]
    cli.main()
