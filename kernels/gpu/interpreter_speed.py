"""Keeps what Triton's interpreter would work out again for each operation. It changes no result."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import triton.language as tl


def spare_repeated_work(interpreter: Any) -> None:
    _patch_the_language_once(interpreter)
    _remember_types()
    _remember_promotions(interpreter)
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


def _remember_promotions(interpreter: Any) -> None:
    """Triton's rules give the types of an operator's operands once. The broadcasting is left to NumPy."""
    semantic, builder = interpreter.interpreter_semantic, interpreter.interpreter_builder
    promote = semantic.binary_op_type_checking_impl

    def kind(value: Any) -> str:
        return value.type.name if isinstance(value, tl.tensor) else repr(value)

    def converted(value: Any, like: Any) -> Any:
        if not isinstance(value, tl.tensor):
            return tl.tensor(interpreter.TensorHandle(like.handle.data.flat[:1], like.dtype), like.type)
        same = value.dtype.name == like.dtype.name
        return tl.tensor(value.handle if same else builder.cast_impl(value.handle, like.dtype), like.type)

    samples: dict[object, Any] = {}

    def promoted(left: Any, right: Any, *flags: bool, **options: bool) -> Any:
        if (key := (kind(left), kind(right), flags, *options.items())) not in samples:
            samples[key] = promote(left, right, *flags, **options)
        return converted(left, samples[key][0]), converted(right, samples[key][1])

    semantic.binary_op_type_checking_impl = promoted
