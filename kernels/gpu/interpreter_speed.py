"""Keeps what Triton's interpreter would work out again for each operation. It changes no result."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import triton.language as tl

from samebit.kernels.gpu.interpreter_replay import replay_operations


def spare_repeated_work(interpreter: Any) -> None:
    _patch_the_language_once(interpreter)
    _remember_types()
    _leave_the_arguments_in_place(interpreter.GridExecutor)
    replay_operations(interpreter)
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype, lambda kind: kind.name)


def _remembering(function: Callable[..., Any], key_of: Callable[..., object]) -> Callable[..., Any]:
    """Like functools.cache, for arguments that cannot be hashed."""
    results: dict[object, Any] = {}

    def remembered(*arguments: Any) -> Any:
        if (key := key_of(*arguments)) not in results:
            results[key] = function(*arguments)
        return results[key]

    return remembered


def _patch_the_language_once(interpreter: Any) -> None:
    """It does so for each call of a kernel or within one. This process compiles nothing, so the patches may stay."""
    patch = _remembering(interpreter._patch_lang, lambda function: function.__module__)
    lasting = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda function: patch(function) and lasting


def _remember_types() -> None:
    """Making a tensor or its type takes longer than NumPy's arithmetic on it."""

    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__

    def fields(kind: Any, make: Any, *arguments: Any) -> Any:
        make(made := object.__new__(kind), *arguments)
        return made.__dict__

    of_block = _remembering(partial(fields, tl.block_type, make_block), lambda element, shape: (element.name, *shape))
    of_tensor = _remembering(partial(fields, tl.tensor, make_tensor, None), lambda kind: kind.name)
    tl.block_type.__init__ = lambda self, element_ty, shape: self.__dict__.update(of_block(element_ty, shape))
    tl.tensor.__init__ = lambda self, handle, type: self.__dict__.update(of_tensor(type), handle=handle)


def _leave_the_arguments_in_place(executor: Any) -> None:
    """It would copy each to the host and back, and they are on the host already."""
    executor._init_args_hst = lambda _, arguments, options: (arguments, options)
    executor._restore_args_dev = lambda *_: None
