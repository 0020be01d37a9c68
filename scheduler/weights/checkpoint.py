"""Weights by name. Each is checked for shape and read once, and one that no parameter asks for fails the load."""

import contextlib
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from samebit.base.errors import FatalError
from samebit.config.model_files import weight_files
from samebit.kernels.interface import Weights

# Checkpoints differ in whether they keep the base model's prefix, and old ones store buffers that are not weights.
_PREFIXES = ("model.", "transformer.")
_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
_LARGEST_TABLE = 100 << 20
_NOISE_PERIOD = 1_000_003  # repeating is far quicker than drawing billions, and a prime keeps the rows apart


class Checkpoint(Protocol):
    """A source of a model's tensors.

    Names are those of transformers, without the leading `model.` or `transformer.`.
    """

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Weights: ...

    def finish(self) -> None:
        """Called once the model has taken all that it needs."""


class SafetensorsCheckpoint:
    """The safetensors files of a model's folder."""

    def __init__(self, folder: Path, quiet: bool = False) -> None:
        self._folder = folder
        self._unread: dict[str, tuple[Path, str]] = {}
        self._stamps = {path: _stamp(path) for path in weight_files(folder)}
        self._files: dict[Path, Any] = {}
        for path in self._stamps:
            with _reading(path):  # not mapped, or a file that is cut short meanwhile would end the process
                self._files[path] = safe_open(path, "numpy", backend="pread")
            for stored_name in self._files[path].keys():  # noqa: SIM118 (it is no dict)
                name = plain_name(stored_name)
                if name in self._unread:
                    raise FatalError(f"{stored_name} is stored twice: in {self._unread[name][0]} and in {path}")
                if name is not None:
                    self._unread[name] = path, stored_name
        self._progress = tqdm(
            total=len(self._unread), desc="Loading weights", unit=" tensors", delay=0.1, disable=quiet
        )

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Weights:
        if name not in self._unread:
            raise FatalError(f"the checkpoint in {self._folder} has no tensor {name}")
        path, stored_name = self._unread.pop(name)
        with _reading(path):
            header = self._files[path].get_slice(stored_name)
            if tuple(header.get_shape()) != shape:
                raise FatalError(
                    f"{stored_name} in {path} has shape {header.get_shape()}, but config.json implies {list(shape)}"
                )
            if (dtype := header.get_dtype()) not in ("BF16", "F16", "F32", "F64"):
                raise FatalError(f"{stored_name} in {path} is {dtype}; quantized checkpoints are not supported")
            tensor: Weights = self._files[path].get_tensor(stored_name)
        self._progress.update()
        return tensor

    def finish(self) -> None:
        self._progress.close()
        self._files.clear()
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise FatalError(f"{path} changed while it was read")
        for path, stored_name in self._unread.values():
            raise FatalError(f"{stored_name} in {path} is not part of the model that config.json describes")


class DummyCheckpoint:
    """Random weights that depend only on their names. Matrices come rounded to `dtype`, which is quicker to move."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Weights:
        count = min(math.prod(shape), _NOISE_PERIOD)
        noise = 0.02 * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(count, np.float32)
        noise = np.resize(noise.astype(self._dtype) if len(shape) == 2 else noise, shape)
        is_norm_scale = len(shape) == 1 and name.endswith("weight")
        return 1 + noise if is_norm_scale else noise

    def finish(self) -> None:
        pass


def plain_name(stored_name: str) -> str | None:
    """None for what is no weight."""
    if stored_name.endswith(_BUFFERS):
        return None
    return stored_name.partition(".")[2] if stored_name.startswith(_PREFIXES) else stored_name


def _stamp(path: Path) -> tuple[int, int, int]:
    with _reading(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise FatalError(f"cannot read {path}: {_where_it_breaks_off(path) or error}") from None


def _where_it_breaks_off(path: Path) -> str | None:
    """safetensors says only that a file is incomplete. It begins with the length of a JSON table of its tensors."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as file:
        size, table_size = path.stat().st_size, int.from_bytes(file.read(8), "little")
        table = json.loads(file.read(min(table_size, _LARGEST_TABLE)))
        ends = {
            name: 8 + table_size + entry["data_offsets"][1] for name, entry in table.items() if name != "__metadata__"
        }
        _, name = min((end, name) for name, end in ends.items() if end > size)
        return f"it is cut off in {name}, after {size} of {max(ends.values())} bytes"
    return None
