"""Has the C library keep a step's scratch memory, which a CPU otherwise maps anew at every step."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_KEPT_BYTES = 2**28  # no more, since the heap may come to hold several such buffers
_MOST_CORES = 16  # more threads than this would queue for one arena


def keep_freed_memory() -> None:
    """Call it before JAX starts its threads. It leaves alone a glibc that the user has tuned."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc" or len(os.sched_getaffinity(0)) > _MOST_CORES:
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_MMAP_THRESHOLD, _KEPT_BYTES):  # refused before glibc 2.35
        mallopt(_TRIM_THRESHOLD, 2 * _KEPT_BYTES)
        mallopt(_ARENA_MAX, 1)  # a thread's own arena holds nothing over 64 MiB
