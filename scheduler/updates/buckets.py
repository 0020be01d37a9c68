"""When the buckets from a trainer's group make an update. Most trainers do not say which is their first, or last."""

import logging
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from samebit.base.errors import InvalidRequest
from samebit.kernels.interface import Weights
from samebit.protocol.messages import State
from samebit.scheduler.updates.staging import Staging
from samebit.scheduler.weights.checkpoint import plain_name
from samebit.scheduler.weights.parameters import Layout

_log = logging.getLogger(__name__)


class Served(Protocol):
    state: State

    def swap(self, tensors: Mapping[str, Weights], version: str | None, suffix: str = "", path: str = "") -> str: ...


@dataclass
class _Update:
    staging: Staging
    within_pause: bool
    declared: bool = False  # by BeginUpdate, so that only EndUpdate ends it
    opening: set[str] = field(default_factory=set)  # the names in its first bucket
    version: str | None = None
    fault: str = ""  # it then stays, or the rest of its buckets would pass for the start of the next update

    def spoil(self, fault: str) -> None:
        self.fault = self.fault or fault
        self.staging.tensors.clear()

    def has_other_version(self, version: str | None) -> bool:
        return len({version, self.version} - {None}) > 1


class Buckets:
    """They take effect together, once every tensor has come. Fewer do only at EndUpdate, or as a pause ends."""

    def __init__(self, layout: Layout, served: Served) -> None:
        self.arriving = 0
        self._layout = layout
        self._served = served
        self._update: _Update | None = None
        self._may_trail: dict[str, int] = {}  # a tied tensor's checksum, under the name that the last update lacked

    def begin(self) -> str:
        self._open().declared = True
        return "The buckets that follow take effect at /end_weight_update."

    def add(self, named: list[tuple[str, Weights]], version: str | None) -> str:
        names = _plain(name for name, _ in named)
        if names <= self._may_trail.keys():
            return self._check_trailing(named)
        update = self._update_with(names, version)
        if update.fault:
            raise InvalidRequest(
                f"{update.fault}, so the old weights still serve; send the update again from its start"
            )
        try:
            update.staging.add(named)
        except InvalidRequest:
            self.spoil()
            raise
        if update.declared or update.staging.missing:
            return (
                f"{self._progress(update)} are staged and not served yet. They take effect "
                f"{'' if update.declared else 'when the others have come, or '}at /end_weight_update."
            )
        for alias, name in self._layout.aliases.items():
            for absent in {alias, name} - update.staging.names:
                self._may_trail[absent] = _checksum(update.staging.tensors[name])
        return self._apply(update)

    def lose(self, announced: Iterable[str], version: str | None) -> None:
        """A bucket did not arrive."""
        if not (names := _plain(announced)) <= self._may_trail.keys():
            self._update_with(names, version)
            self.spoil()

    def spoil(self) -> None:
        if self._update:
            self._update.spoil("a bucket of this update failed")

    def supersede(self) -> None:
        self._may_trail.clear()
        if self._update and self._update.opening:
            self._update.spoil("other weights came between this update's buckets")

    def expect_no_end(self) -> None:
        """The trainer that declared the update may be gone, and the next one may not use that pair of calls."""
        if self._update:
            self._update.declared = False

    def end(self, version: str | None) -> str:
        if self.arriving:
            raise InvalidRequest("a bucket is still arriving")
        update, self._update = self._update, None
        if update and update.fault:
            raise InvalidRequest(f"{update.fault}, so none of it is served")
        if update and update.staging.tensors:
            update.version = version or update.version
            return self._apply(update)
        if version not in (None, self._served.state.weight_version):
            raise InvalidRequest(
                f"no tensors are staged for version {version}. Without /begin_weight_update, buckets take effect as "
                "soon as all have come, under their own weight_version"
            )
        return "No tensors were staged."

    def end_pause(self) -> str:
        """The trainer may have sent just the tensors that it trains, or broken off. So the version says `partial`."""
        if (update := self._update) is None:
            return ""
        if self.arriving or update.declared or not update.within_pause:
            return _warn(f"{self._progress(update)} are staged and not served.") if update.staging.tensors else ""
        self._update = None
        if not update.staging.tensors:
            return update.fault and _warn(f"The weights did not change, because {update.fault}.")
        if not (missing := update.staging.missing):
            return self._apply(update)
        return _warn(f"Only {self._progress(update)} came, and {missing[0]} did not. {self._apply(update, '.partial')}")

    def _update_with(self, names: set[str], version: str | None) -> _Update:
        """The update that a bucket is part of."""
        update = self._update
        if update is None or (not update.declared and self._is_over(update, names, version)):
            update = self._open()
        if update.has_other_version(version):
            update.spoil("this update's buckets name two versions")
        update.opening, update.version = update.opening or names, version or update.version
        return update

    def _is_over(self, update: _Update, names: set[str], version: str | None) -> bool:
        paused_since = self._served.state.paused and not update.within_pause
        return bool(names & update.opening or update.has_other_version(version) or (update.fault and paused_since))

    def _open(self) -> _Update:
        if self._update and self._update.staging.tensors:
            _warn(f"{self._progress(self._update)} were staged and never served, because a new update began.")
        self._may_trail.clear()
        self._update = _Update(Staging(self._layout), self._served.state.paused is not None)
        return self._update

    def _check_trailing(self, named: list[tuple[str, Weights]]) -> str:
        for name, tensor in named:
            if (plain := plain_name(name)) and self._may_trail.pop(plain, None) != _checksum(tensor):
                raise InvalidRequest(f"{name} differs from the tensor that it is tied to, which now serves for both")
        return "The bucket has nothing new."

    def _apply(self, update: _Update, suffix: str = "") -> str:
        self._update = None
        return self._served.swap(update.staging.tensors, update.version, suffix)

    def _progress(self, update: _Update) -> str:
        return f"{len(update.staging.tensors)} of {len(self._layout.shapes)} tensors"


def _plain(names: Iterable[str]) -> set[str]:
    return set(filter(None, map(plain_name, names)))


def _checksum(tensor: Weights) -> int:
    return zlib.crc32(tensor.reshape(-1).view("u1").data)


def _warn(warning: str) -> str:
    _log.warning("%s", warning)
    return warning
