"""Keep the memory of one step for the next."""

import ctypes
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def disable_malloc_trimming() -> None:
    """Have glibc reuse freed blocks in this process instead of returning them to the system.

    PyTorch caches GPU memory but not the CPU's. Each step would otherwise map its tensors afresh and take a page
    fault for every 4 kB of them.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
