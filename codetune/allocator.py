"""Tunes the C library's allocator for work that frees and takes the same memory again and again."""

import ctypes
import os
import platform

# glibc's numbers for two parameters of mallopt.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_LARGEST_INT = 2**31 - 1


def keep_freed_memory() -> None:
    """Keep glibc from handing freed memory back to the kernel, which must zero it again for the next use."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, _LARGEST_INT)
