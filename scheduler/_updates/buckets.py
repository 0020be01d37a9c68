"""When the buckets from a trainer's group make an update. Most trainers do not say which bucket is their last."""

import logging
from collections.abc import Mapping
from typing import Protocol

from samebit._errors import InvalidRequest
from samebit._messages import State
from samebit.kernels._interface import Weights
from samebit.scheduler._checkpoint import plain_name
from samebit.scheduler._parameters import Layout
from samebit.scheduler._updates.staging import Staging

_log = logging.getLogger(__name__)


class Served(Protocol):
    state: State

    def swap(self, tensors: Mapping[str, Weights], version: str | None, suffix: str = "", path: str = "") -> str: ...


class Buckets:
    """They take effect together, once every tensor has come. Fewer do only at EndUpdate, or as a pause ends."""

    def __init__(self, layout: Layout, served: Served) -> None:
        self.arriving = 0
        self._layout = layout
        self._served = served
        self._version: str | None = None
        self._between_calls = False  # BeginUpdate and EndUpdate
        self._may_trail: set[str] = set()  # the other name of a tied tensor, after the bucket that completed an update
        self._restart()

    def begin(self) -> str:
        self._drop("a new update began")
        self._between_calls = True
        return "The buckets that follow take effect at /end_weight_update."

    def add(self, named: list[tuple[str, Weights]], version: str | None) -> str:
        names, trailing, self._may_trail = {plain_name(name) for name, _ in named} - {None}, self._may_trail, set()
        if names <= trailing:
            return "The bucket has nothing new."
        if names & self._staging.names or len({version, self._version} - {None}) > 1:
            self._drop("a new update began")
        if not self._staging.tensors:
            self._within_pause = self._served.state.paused is not None
        self._staging.add(named)
        self._version = version or self._version
        if self._between_calls or self._staging.missing:
            return (
                f"{self._progress()} are staged and not served yet. They take effect "
                f"{'' if self._between_calls else 'when the others have come, or '}at /end_weight_update."
            )
        self._may_trail = {name for pair in self._layout.aliases.items() for name in pair} - self._staging.names
        return self._apply()

    def supersede(self) -> None:
        self._drop("other weights came first")

    def fail(self) -> None:
        """What is left of this update, and what is yet to come of it, must not pass for a whole one."""
        self._restart()
        self._broken = True

    def end(self, version: str | None) -> str:
        if self.arriving:
            raise InvalidRequest("a bucket is still arriving")
        self._between_calls, self._version = False, version or self._version
        if self._broken and self._staging.missing:
            self._restart()
            raise InvalidRequest("a bucket of this update failed, so the old weights still serve")
        return self._apply() if self._staging.tensors else "No tensors were staged."

    def end_pause(self) -> str:
        """The trainer may have sent just the tensors that it trains, or broken off. So the version says `partial`."""
        if self.arriving or self._between_calls or (self._staging.tensors and not self._within_pause):
            return ""
        if self._broken or not self._staging.tensors:
            return self._drop("a bucket failed")
        warning = f"Only {self._progress()} came, and {self._staging.missing[0]} did not. {self._apply('.partial')}"
        _log.warning("%s", warning)
        return warning

    def _apply(self, suffix: str = "") -> str:
        tensors, version = self._staging.tensors, self._version
        self._restart()
        return self._served.swap(tensors, version, suffix)

    def _drop(self, why: str) -> str:
        warning = f"{self._progress()} were staged and never served, because {why}." if self._staging.tensors else ""
        if warning:
            _log.warning("%s", warning)
        self._restart()
        return warning

    def _progress(self) -> str:
        return f"{len(self._staging.tensors)} of {len(self._layout.shapes)} tensors"

    def _restart(self) -> None:
        self._staging = Staging(self._layout)
        self._version = None
        self._broken = self._within_pause = False
