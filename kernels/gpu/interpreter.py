"""Corrects Triton's interpreter where it differs from the compiler, so that both run the very same kernels."""

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from samebit.kernels.gpu.interpreter_speed import spare_repeated_work

INTERPRETED: bool = triton.knobs.runtime.interpret


def correct_interpreter() -> None:
    from triton.runtime import interpreter

    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
    plain_cast, plain_splat, patch_tensor = builder.cast_impl, builder.create_splat, interpreter._patch_lang_tensor

    def numbers(value: Any) -> Any:
        """It keeps bfloat16 as 16-bit integers, multiplies them as such, and cuts where it should round."""
        return value.data.view(ml_dtypes.bfloat16) if value.dtype.scalar == tl.bfloat16 else value.data

    def cast(value: Any, to: Any) -> Any:
        if to.scalar == tl.bfloat16:
            return handle(numbers(value).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        if value.dtype.scalar == tl.bfloat16:
            value = handle(numbers(value).astype(np.float32), tl.float32)
        return plain_cast(value, to)

    def dot(a: Any, b: Any, total: Any, *_: object) -> Any:
        """BLAS may add up a tile's rows in different orders. In float64 the difference is rounded away."""
        product = numbers(a).astype(np.float64) @ numbers(b).astype(np.float64)
        return handle((product + total.data).astype(np.float32), tl.float32)

    def splat(block: Any, value: Any) -> Any:
        """It gives the result of a comparison the type of what was compared."""
        return plain_splat(block, handle(value.data, tl.int1) if value.data.dtype == np.bool_ else value)

    def all_ones(kind: Any) -> Any:
        """For `~`. Triton 3.6 writes -1, which NumPy refuses for an unsigned type."""
        return handle(~np.zeros(1, interpreter._get_np_dtype(kind)), kind.scalar)

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # Triton 3.6 with NumPy 2.4

    builder.cast_impl, builder.create_dot, builder.create_splat = cast, dot, splat
    builder.get_all_ones_value = all_ones
    interpreter._patch_lang_tensor = patch_tensor_and_index
    # It would spend most of its time on checks for overflow whose results it then ignores.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    np.seterr(all="ignore")  # infinities and NaN are part of the arithmetic
    spare_repeated_work(interpreter)
