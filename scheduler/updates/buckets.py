"""When the buckets from a trainer's group make an update. Most trainers do not say which is their first, or last.

An update is `open` from its first bucket, or `declared` if the trainer announced it. A declared one waits for the
trainer to end it, unless the server leaves its group. One that has `failed` stays, or the rest of its buckets would
pass for the start of the next update.
"""

import logging
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from samebit.base.errors import InvalidRequest
from samebit.kernels.interface import Weights
from samebit.protocol.messages import State
from samebit.scheduler.updates.staging import HOW_TO_UNTIE, Staging
from samebit.weights.parameters import Layout

_log = logging.getLogger(__name__)

_Phase = Literal["idle", "open", "failed", "declared", "declared, failed"]
_Event = Literal["begin", "first bucket", "fault", "all have come", "pause ends", "group left", "end"]
# An event that a phase does not list changes nothing.
_TRANSITIONS: dict[_Phase, dict[_Event, _Phase]] = {
    "idle":             {"begin": "declared", "first bucket": "open"},
    "open":             {"begin": "declared", "first bucket": "open", "end": "idle", "pause ends": "idle",
                         "fault": "failed", "all have come": "idle"},
    "failed":           {"begin": "declared", "first bucket": "open", "end": "idle", "pause ends": "idle"},
    "declared":         {"begin": "declared", "group left": "open", "end": "idle", "fault": "declared, failed"},
    "declared, failed": {"begin": "declared", "group left": "failed", "end": "idle"},
}  # fmt: skip


class Served(Protocol):
    """What an update needs of the scheduler: its state, and the swap of the weights."""

    state: State

    def swap(self, staging: Staging, version: str | None, suffix: str = "", path: str = "") -> str: ...


@dataclass
class _Update:
    staging: Staging
    within_pause: bool = False
    opening: set[str] = field(default_factory=set)  # the names in its first bucket
    version: str | None = None
    fault: str = ""

    def has_other_version(self, version: str | None) -> bool:
        return len({version, self.version} - {None}) > 1


class Buckets:
    """The update that is being gathered from buckets, and its phase. It is swapped in on the way back to idle."""

    def __init__(self, layout: Layout, served: Served) -> None:
        self.arriving = 0
        self._layout = layout
        self._served = served
        self._phase: _Phase = "idle"
        self._update = _Update(Staging(layout))  # empty while idle
        self._may_trail: dict[str, int] = {}  # a tied tensor's checksum, under the name that the last update lacked

    @property
    def is_idle(self) -> bool:
        return self._phase == "idle"

    def drop(self) -> None:
        """Forgets the update, whatever its phase."""
        self._on("end")

    def begin(self) -> str:
        self._open("begin")
        return "The buckets that follow take effect at /end_weight_update."

    def add(self, named: list[tuple[str, Weights]], version: str | None) -> str:
        names = self._names(name for name, _ in named)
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
            self.fail()
            raise
        if update.staging.missing or not self._on("all have come"):
            return (
                f"{self._progress(update)} are staged and not served yet. They take effect "
                f"{'' if self._phase == 'declared' else 'when the others have come, or '}at /end_weight_update."
            )
        for alias, name in self._layout.aliases.items():
            for absent in {alias, name} - update.staging.names:
                self._may_trail[absent] = _checksum(update.staging.tensors[name])
        return self._apply(update)

    def lose(self, announced: Iterable[str], version: str | None) -> None:
        """A bucket did not arrive."""
        if not (names := self._names(announced)) <= self._may_trail.keys():
            self._update_with(names, version)
            self.fail()

    def fail(self, fault: str = "a bucket of this update failed") -> None:
        if self._on("fault"):
            self._update.fault = fault
            self._update.staging.tensors.clear()

    def supersede(self) -> None:
        self._may_trail.clear()
        if self._update.opening:
            self.fail("other weights came between this update's buckets")

    def group_left(self) -> None:
        """The trainer that declared the update may be gone, and the next one may not use that pair of calls."""
        self._on("group left")

    def end(self, version: str | None) -> str:
        if self.arriving:
            raise InvalidRequest("a bucket is still arriving")
        update = self._update
        self._on("end")
        if update.fault:
            raise InvalidRequest(f"{update.fault}, so none of it is served")
        if update.staging.tensors:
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
        update = self._update
        if self.arriving or not update.within_pause or not self._on("pause ends"):
            return _warn(f"{self._progress(update)} are staged and not served.") if update.staging.tensors else ""
        if not update.staging.tensors:
            return update.fault and _warn(f"The weights did not change, because {update.fault}.")
        if not (missing := update.staging.missing):
            return self._apply(update)
        return _warn(f"Only {self._progress(update)} came, and {missing[0]} did not. {self._apply(update, '.partial')}")

    def _on(self, event: _Event) -> bool:
        """Takes the transition, if this phase has one for the event."""
        if (phase := _TRANSITIONS[self._phase].get(event)) is None:
            return False
        self._phase = phase
        if phase == "idle":
            self._update = _Update(Staging(self._layout))
        return True

    def _update_with(self, names: set[str], version: str | None) -> _Update:
        """The update that a bucket is part of."""
        if self._looks_first(names, version):
            self._open("first bucket")
        update = self._update
        if update.has_other_version(version):
            self.fail("this update's buckets name two versions")
        update.opening, update.version = update.opening or names, version or update.version
        return update

    def _looks_first(self, names: set[str], version: str | None) -> bool:
        update = self._update
        paused_since_fault = update.fault and self._served.state.paused and not update.within_pause
        starts_over = names & update.opening or update.has_other_version(version) or paused_since_fault
        return self._phase == "idle" or bool(starts_over)

    def _open(self, event: _Event) -> None:
        if not self._on(event):
            return
        if self._update.staging.tensors:
            _warn(f"{self._progress(self._update)} were staged and never served, because a new update began.")
        self._may_trail.clear()
        self._update = _Update(Staging(self._layout), within_pause=self._served.state.paused is not None)

    def _check_trailing(self, named: list[tuple[str, Weights]]) -> str:
        for given, tensor in named:
            if (name := self._layout.spellings.name(given)) and self._may_trail.pop(name, None) != _checksum(tensor):
                raise InvalidRequest(
                    f"{given} differs from the tensor that it is tied to, which now serves for both; {HOW_TO_UNTIE}"
                )
        return "The bucket has nothing new."

    def _apply(self, update: _Update, suffix: str = "") -> str:
        return self._served.swap(update.staging, update.version, suffix)

    def _progress(self, update: _Update) -> str:
        return f"{len(update.staging.tensors)} of {len(self._layout.shapes)} tensors"

    def _names(self, given: Iterable[str]) -> set[str]:
        return set(filter(None, map(self._layout.spellings.name, given)))


def _checksum(tensor: Weights) -> int:
    return zlib.crc32(tensor.reshape(-1).view("u1").data)


def _warn(warning: str) -> str:
    _log.warning("%s", warning)
    return warning
