"""One choice's routed experts, gathered from its prompt and its chunks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from samebit.protocol.messages import RouteFormat

if TYPE_CHECKING:
    from numpy.typing import NDArray


class RouteLog:
    """The rows so far. Siblings share those of their prompt."""

    def __init__(self, form: RouteFormat) -> None:
        self._form = form
        self._parts: list[bytes] = []

    def add(self, rows: bytes | None) -> None:
        if rows is not None:
            self._parts.append(rows)

    def array(self) -> NDArray[Any] | None:
        """[rows, layers, top_k], or None if not even the prompt was computed."""
        import numpy as np  # here, since this process has no other need of it

        if not self._parts:
            return None
        rows = np.frombuffer(bytearray().join(self._parts), self._form.dtype)
        return rows.reshape(-1, self._form.layers, self._form.top_k)
