"""Block FP8 and MXFP4 tensors, widened as they are read. They are then the same model in the same arithmetic."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from samebit.base.errors import FatalError
from samebit.config.model_config import ModelConfig
from samebit.kernels.cpu.float_mode import in_default_float_mode
from samebit.kernels.interface import Weights
from samebit.weights.formats import FLOATS, Stored

_FP8 = "float8_e4m3fn"
_EXPONENTS = "uint8", "float8_e8m0fnu"  # scales that are powers of two
_BYTES = np.arange(256, dtype=np.uint8)
_FP4_BLOCK_BYTES = 16
_FP4_BLOCKS_AT_ONCE = 1 << 12  # so that their indices stay in the cache


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's `quantization_config`, and the type to widen to."""

    config: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "float32"

    @classmethod
    def of(cls, model: ModelConfig) -> "Quantization":
        return cls(model.quantization_config, model.dtype)

    def widened(self, tensors: list[Stored]) -> Iterator[tuple[str, Stored]]:
        """The tensors of the widened checkpoint, each with the name that it would have there."""
        named, method = {one.name: one for one in tensors}, self.config.get("quant_method")
        scale_names = {one.name: name for one in tensors if (name := _scale_name(one, method))}
        scales = set(scale_names.values())
        for stored in tensors:
            if (scale_name := scale_names.get(stored.name)) is None:
                if stored.name not in scales:
                    yield stored.name, stored
            elif scale_name not in named:
                raise FatalError(f"{stored} is quantized, but {_what_it_has(stored, named)} {scale_name}")
            elif method == "fp8":
                yield stored.name, self._fp8(stored, named[scale_name])
            else:
                yield stored.name.removesuffix("_blocks"), self._mxfp4(stored, named[scale_name])

    def _fp8(self, values: Stored, scales: Stored) -> Stored:
        block = self.config.get("weight_block_size", [128, 128])
        if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
            raise FatalError(
                f"the quantization_config sets weight_block_size to {block}, but it must be two sizes; "
                "FP8 with a scale for each tensor or channel is not supported"
            )
        if len(values.shape) < 2 or 0 in values.shape:
            raise FatalError(f"{values} is {_FP8} of shape {values.shape}, but only a matrix has blocks")
        grid = [-(-size // side) for size, side in zip(values.shape[-2:], block, strict=True)]
        _require(scales, [*FLOATS.values(), *_EXPONENTS], values.shape[:-2] + grid, f"FP8 in blocks of {block}")
        return values._replace(
            dtype=self.dtype, read=lambda: _widen_fp8(values.read(), scales.read(), block, self.dtype)
        )

    def _mxfp4(self, blocks: Stored, scales: Stored) -> Stored:
        if len(blocks.shape) != 4:
            raise FatalError(f"{blocks} has shape {blocks.shape}, but MXFP4 has [experts, outputs, blocks, 16]")
        experts, outputs, count, _ = blocks.shape
        _require(blocks, ["uint8"], [experts, outputs, count, _FP4_BLOCK_BYTES], "MXFP4")
        _require(scales, [*_EXPONENTS], [experts, outputs, count], "MXFP4")
        return blocks._replace(
            dtype=self.dtype,
            shape=[experts, 2 * _FP4_BLOCK_BYTES * count, outputs],  # as transformers has them, once widened
            read=lambda: _widen_mxfp4(blocks.read(), scales.read(), self.dtype).swapaxes(1, 2),
        )


def _scale_name(stored: Stored, method: object) -> str | None:
    if method == "fp8" and stored.dtype == _FP8:
        return f"{stored.name}_scale_inv"
    if method == "mxfp4" and stored.name.endswith("_blocks"):
        return stored.name.removesuffix("_blocks") + "_scales"
    return None


def _what_it_has(stored: Stored, named: Mapping[str, Stored]) -> str:
    if (other := f"{stored.name}_scale") in named:
        return f"FP8 with a scale for each tensor or channel is not supported: it has {other} in place of"
    return "the checkpoint has no"


def _require(stored: Stored, dtypes: list[str], shape: list[int], scheme: str) -> None:
    if stored.dtype not in dtypes or stored.shape != shape:
        raise FatalError(
            f"{stored} is {stored.dtype} of shape {stored.shape}, but {scheme} implies {' or '.join(dtypes)} of "
            f"shape {shape}; other quantizations are not supported"
        )


@in_default_float_mode
@np.errstate(all="ignore")  # the tables hold values that no weight may have
def _widen_fp8(values: Weights, scales: Weights, block: list[int], dtype: str) -> Weights:
    """Each value times its block's scale in float32, rounded to `dtype`. A block has a table of its 256 results."""
    (height, width), widened = block, np.empty(values.shape, dtype)
    scales = (scales.view(ml_dtypes.float8_e8m0fnu) if scales.itemsize == 1 else scales).astype(np.float32)
    levels = _BYTES.view(_FP8).astype(np.float32)
    table_starts = np.arange(values.shape[-1]) // width * len(levels)
    for *matrix, band in np.ndindex(scales.shape[:-1]):
        tables = np.outer(scales[*matrix, band], levels).astype(dtype)
        rows = *matrix, slice(band * height, (band + 1) * height)
        _look_up(tables, table_starts + values[rows].view(np.uint8), widened[rows])
    return widened


def _widen_mxfp4(blocks: Weights, scales: Weights, dtype: str) -> Weights:
    """[experts, outputs, inputs]"""
    packed, exponents = blocks.reshape(-1, _FP4_BLOCK_BYTES), scales.view(np.uint8).reshape(-1, 1)
    widened = np.empty((len(packed), 2 * _FP4_BLOCK_BYTES), dtype)
    for start in range(0, len(packed), _FP4_BLOCKS_AT_ONCE):
        rows = slice(start, start + _FP4_BLOCKS_AT_ONCE)
        _look_up(_fp4_pairs(dtype), exponents[rows].astype(np.intp) * 256 + packed[rows], widened[rows])
    return widened.reshape(*blocks.shape[:2], -1)


@functools.cache
@in_default_float_mode
@np.errstate(all="ignore")
def _fp4_pairs(dtype: str) -> Weights:
    """[scale, byte, 2]: the two values in a byte, of which the low four bits come first."""
    levels = np.stack([_BYTES & 15, _BYTES >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    pairs: Weights = np.multiply.outer(_BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32), levels).astype(dtype)
    return pairs


def _look_up(table: Weights, indices: Any, out: Weights) -> None:
    """An entry may be several values. NumPy is quickest if it is one integer, and if it need not check the indices."""
    entry = f"u{out.nbytes // indices.size}"
    np.take(table.view(entry), indices, out=out.view(entry), mode="clip")
