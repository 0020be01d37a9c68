"""A floating-point mode such as a trainer, or a library that it loads, may have set."""

import contextlib
import ctypes
import platform

_LIBM = ctypes.CDLL("libm.so.6")
# Which word of a fenv_t holds the mode, the bits there that round upwards and flush denormals, and the flags.
_WORD, _HOSTILE, _FLAGS = {"x86_64": (7, 0xC040, 0x3F), "aarch64": (0, 0x140_0000, 0)}[platform.machine()]


def _environment():
    environment = (ctypes.c_uint32 * 8)()
    _LIBM.fegetenv(environment)
    return environment


@contextlib.contextmanager
def hostile_float_mode():
    """Rounds upwards and flushes denormals. Fails if the body leaves another mode behind."""
    before, hostile, one, tiny = _environment(), _environment(), 1.0, 5e-324
    hostile[_WORD] |= _HOSTILE
    _LIBM.fesetenv(hostile)
    try:
        assert one + 1e-30 > one and not tiny * one
        yield
        assert _environment()[_WORD] | _FLAGS == hostile[_WORD] | _FLAGS
    finally:
        _LIBM.fesetenv(before)
