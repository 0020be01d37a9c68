"""The tensors of one update, each checked against the model before any is used."""

from collections.abc import Iterable

import numpy as np

from samebit.base.errors import InvalidRequest
from samebit.kernels.interface import Weights
from samebit.weights.digest import Hasher
from samebit.weights.formats import FLOATS
from samebit.weights.names import advice_on
from samebit.weights.parameters import Layout
from samebit.weights.spellings import BadShape, Shape, has_shape

HOW_TO_UNTIE = "for a head of its own, start the server with tie_word_embeddings overridden to false"
_FLOATS = tuple(FLOATS.values())
_LARGEST = {"bfloat16": (2 - 2**-7) * 2.0**127, "float16": 65504, "float32": (2 - 2**-23) * 2.0**127}
_DTYPES = (*_FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64", "float8_e4m3fn", "float8_e5m2")


class Staging:
    """An update's checked tensors, in host memory."""

    def __init__(self, layout: Layout) -> None:
        self.tensors: dict[str, Weights] = {}
        self.names: set[str] = set()  # a tied tensor has two
        self.hasher = Hasher(layout.dtype)
        self._layout = layout

    @property
    def missing(self) -> list[str]:
        return [name for name in self._layout.shapes if name not in self.tensors]

    def add(self, named: Iterable[tuple[str, Weights]]) -> None:
        """Tensors as a trainer has them."""
        for given, tensor in named:
            try:
                views = self._layout.spellings.views(given, tensor)
            except BadShape as error:
                raise InvalidRequest(str(error)) from None
            for name, view in views.items():
                self._check_form(given, tensor.shape, name, view)
                self.put(given, name, np.ascontiguousarray(view))

    def put(self, given: str, name: str, tensor: Weights) -> None:
        """A tensor that fits the layout under this name. It came as `given`, or as part of that."""
        own = self._layout.aliases.get(name, name)
        if not _largest_magnitude(tensor) <= _LARGEST[self._layout.dtype]:
            raise InvalidRequest(f"{given} holds a NaN, an infinity or a value too large for {self._layout.dtype}")
        if own in self.tensors and not np.array_equal(self.tensors[own], tensor):
            advice = f"; {HOW_TO_UNTIE}" if own in self._layout.aliases.values() else ""
            raise InvalidRequest(
                f"{given} differs from another tensor of this update, and both stand for {own}{advice}"
            )
        self.tensors[own] = tensor
        self.hasher.add(own, tensor)
        self.names.add(name)

    def _check_form(self, given: str, given_shape: Shape, name: str, view: Weights) -> None:
        if (shape := self._layout.shapes.get(self._layout.aliases.get(name, name))) is None:
            advice = advice_on(given) or "; use the names of its Hugging Face checkpoint"
            raise InvalidRequest(f"the model has no tensor {given[:200]}{advice}")
        if view.dtype.name not in _FLOATS:
            raise _no_float(given, view.dtype.name)
        if view.shape != shape:
            raise InvalidRequest(
                f"{given} {has_shape(given_shape, name, view.shape)}, but the model's has {list(shape)}"
            )


def numpy_dtype(name: str, of: str) -> "np.dtype[np.generic]":
    if name not in _DTYPES:
        raise _no_float(of[:200], name[:40])
    return np.dtype(name)


def _no_float(name: str, dtype: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is {dtype}; weights must be one of {', '.join(_FLOATS)}, and not quantized")


def _largest_magnitude(tensor: Weights) -> float:
    """NaN if there is one. Floats of one sign are ordered like their bits, and NumPy is far quicker on integers."""
    signed, unsigned = (tensor.view(f"{kind}{tensor.itemsize}") for kind in "iu")
    bits = max(int(signed.max()), int(unsigned.max()) & np.iinfo(signed.dtype).max)
    return float(np.array(bits, signed.dtype).view(tensor.dtype))
