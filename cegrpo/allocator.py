"""Tunes the C allocator for training on a CPU."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Makes glibc reuse large buffers.

    By default it returns each to the kernel, and XLA then spends up to half of every step on page faults. This is
    for a program's entry point, before JAX starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 1 << 30), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
