"""The two formats of a checkpoint's files: safetensors, and torch's pickles."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from samebit.base.errors import FatalError
from samebit.kernels.interface import Weights

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_LARGEST_TABLE = 100 << 20
_UNPICKLER = "samebit.weights.unpickler"


class Stored(NamedTuple):
    """A tensor in a file."""

    path: Path
    name: str
    dtype: str  # one of FLOATS' values, or the format's own word for any other
    shape: list[int]


class Reader(Protocol):
    """Reads files of one format, a tensor at a time."""

    def open(self, path: Path) -> list[Stored]: ...

    def read(self, stored: Stored) -> Weights: ...

    def close(self) -> None: ...


def reader_for(path: Path) -> Reader:
    return _Safetensors() if path.suffix == ".safetensors" else _Pickles()


class _Safetensors:
    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}

    def open(self, path: Path) -> list[Stored]:
        with reading(path):  # not mapped, or a file that is cut short meanwhile would end the process
            self._files[path] = safe_open(path, "numpy", backend="pread")
            file = self._files[path]
            headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        return [
            Stored(path, name, FLOATS.get(header.get_dtype(), header.get_dtype()), header.get_shape())
            for name, header in headers.items()
        ]

    def read(self, stored: Stored) -> Weights:
        with reading(stored.path):
            tensor: Weights = self._files[stored.path].get_tensor(stored.name)
        return tensor

    def close(self) -> None:
        self._files.clear()


class _Pickles:
    """Only torch reads these safely. It runs in a process of its own, so that none of it stays in the scheduler."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", _UNPICKLER]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def open(self, path: Path) -> list[Stored]:
        return [Stored(path, *entry) for entry in self._ask(path, None)]

    def read(self, stored: Stored) -> Weights:
        data = np.empty(self._ask(stored.path, stored.name), np.uint8)
        if self._process.stdout.readinto(data) < len(data):
            raise FatalError(f"cannot read {stored.path}: it breaks off in {stored.name}")
        return data.view(stored.dtype).reshape(stored.shape)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _ask(self, path: Path, name: str | None) -> Any:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([str(path), name]).encode() + b"\n")
            self._process.stdin.flush()
        answer = json.loads(self._process.stdout.readline() or '"the process that reads it has ended"')
        if isinstance(answer, str):
            raise FatalError(f"cannot read {path}: {_placeholder(path) or answer}")
        return answer


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise FatalError(f"cannot read {path}: {_placeholder(path) or _where_it_breaks_off(path) or error}") from None


def _placeholder(path: Path) -> str | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(100).startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    return None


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
