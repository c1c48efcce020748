"""Starts ranks from a process that has imported torch and DeepSpeed already, which saves most of a small run's time.

The ranks are real all the same. A test that runs the command in a process of its own starts them as users do.
"""

import multiprocessing
import os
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
