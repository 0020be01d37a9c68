"""From a tensor as a checkpoint or a trainer has it to the model's tensors, which are one for each expert."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samebit.weights.names import plain_name

Shape = tuple[int, ...]

_FUSED = re.compile(r"(?P<experts>.*\.experts)\.(?P<projections>gate_up|down)_proj(?P<bias>_bias)?")


class BadShape(ValueError):
    """A fused tensor that does not split into the model's experts."""

    def __init__(self, stored_name: str, reason: str) -> None:
        super().__init__(f"{stored_name} {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Spellings:
    """The other ways in which a family's tensors are stored. Its patterns apply to what `plain_name` gives.

    Experts are fused as in transformers 5: `experts.gate_up_proj` is [experts, 2 * outputs, inputs] with the gate's
    rows first, `experts.down_proj` is [experts, outputs, inputs], and each may have a `_bias`.
    """

    renamed: Mapping[str, str] = field(default_factory=dict)  # arguments of `re.sub`, one after the other
    skipped: tuple[str, ...] = ()  # searched for in the name, once it is renamed
    experts: int = 0  # in a fused tensor
    transposed: bool = False  # fused matrices are [experts, inputs, outputs]
    interleaved: bool = False  # the gate's outputs are the even ones

    def name(self, stored_name: str) -> str | None:
        """The model's name for it, or a fused tensor's usual one. None if it is to be skipped."""
        if (name := plain_name(stored_name)) is None:
            return None
        for pattern, replacement in self.renamed.items():
            name = re.sub(pattern, replacement, name)
        return None if any(re.search(pattern, name) for pattern in self.skipped) else name

    def views(self, stored_name: str, tensor: Any) -> dict[str, Any]:
        """The model's tensors in a NumPy array or a torch tensor, by name. Nothing is copied."""
        if (name := self.name(stored_name)) is None:
            return {}
        if not (self.experts and (fused := _FUSED.fullmatch(name))):
            return {name: tensor}
        kind, dimensions = ("bias", 2) if fused["bias"] else ("weight", 3)
        if tensor.ndim != dimensions or len(tensor) != self.experts:
            raise BadShape(
                stored_name,
                f"has shape {list(tensor.shape)}, "
                f"but it must have {dimensions} dimensions, the first for all {self.experts} experts",
            )
        if self.transposed and kind == "weight":
            tensor = tensor.swapaxes(1, 2)
        stacks = [tensor] if fused["projections"] == "down" else self._gate_and_up(tensor)
        return {
            f"{fused['experts']}.{number}.{projection}_proj.{kind}": view
            for projection, stack in zip(fused["projections"].split("_"), stacks, strict=True)
            for number, view in enumerate(stack)  # torch unbinds; an index's backward would fill a stack for each
        }

    def shapes(self, stored_name: str, shape: Shape) -> dict[str, Shape]:
        """Those of `views`, without any data."""
        return {name: view.shape for name, view in self.views(stored_name, np.broadcast_to(False, shape)).items()}

    def _gate_and_up(self, stack: Any) -> list[Any]:
        half = stack.shape[1] // 2
        return [stack[:, 0::2], stack[:, 1::2]] if self.interleaved else [stack[:, :half], stack[:, half:]]


def has_shape(stored: Shape, name: str, view: Shape) -> str:
    """For an error about one of a stored tensor's views."""
    return f"has shape {list(stored)}" + ("" if view == stored else f", which gives {name} the shape {list(view)}")
