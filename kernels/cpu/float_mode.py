"""The kernels' floating-point mode, for the Python that computes beside them."""

import functools
import importlib
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def in_default_float_mode(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The function rounds to nearest and keeps denormals, whatever its caller has set. The caller's mode stays."""

    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        native = importlib.import_module("samebit.kernels._portable")
        return cast(_Result, native.call_in_default_mode(lambda: function(*args, **kwargs)))

    return guarded
