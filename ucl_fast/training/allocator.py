"""Keeps glibc from handing the activations' memory back to the system after every step."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1 << 20


@contextlib.contextmanager
def warm_heap() -> Iterator[None]:
    """Keeps freed memory in the heap, since a CPU step otherwise faults in hundreds of MB.

    glibc cannot report its thresholds. They are left at the values that its own adjustment reaches
    in a process that frees large blocks, and the memory is given back on the way out.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 2000 * _MIB)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        libc.malloc_trim(0)
