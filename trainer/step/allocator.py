"""Configure glibc to retain the memory that a step frees. The page faults otherwise cost up to 20% of a step."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Raise malloc's thresholds. Blocks of 32 MiB or more (tables, snapshots) still return to the OS when freed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**29)
