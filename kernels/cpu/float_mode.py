"""The kernels' floating-point mode, for the Python that computes beside them."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def in_default_float_mode(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The function rounds to nearest and keeps denormals, whatever its caller has set. The caller's mode stays."""

    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        result: _Result = _native().call_in_default_mode(functools.partial(function, *args, **kwargs))
        return result

    return guarded


@functools.cache
def _native() -> ModuleType:
    return importlib.import_module("samebit.kernels._portable")
