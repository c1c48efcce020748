"""How many processes are worth starting."""

import os


def usable_cores() -> int:
    """Fewer than the machine has, under Slurm or taskset."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
