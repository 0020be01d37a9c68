"""A file in memory, to hand to another process."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file() -> int:
    """Its descriptor. Through the C library, since conda's Python is built without `os.memfd_create`."""
    if (descriptor := int(_libc.memfd_create(b"samebit", _CLOSE_ON_EXEC))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor
