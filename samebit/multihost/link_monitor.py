"""What a role makes of the frames from the role before it, with no sockets or clock.

ZeroMQ reconnects by itself, and says nothing of what was lost on the way. So each frame names its sender and has a
number, and beats keep the numbers coming. Each frame also says what is wrong further upstream. That way any error
reaches the tokenizer manager, and a frame without any proves to it that the whole ring carries messages.
"""

import logging
from collections.abc import Callable

import msgspec

from samebit.config.settings import Role
from samebit.multihost.identity import Identity, difference
from samebit.processes.heartbeat import BEAT_SECONDS
from samebit.processes.ipc import NEXT

_log = logging.getLogger(__name__)


class Header(msgspec.Struct, frozen=True, omit_defaults=True):
    """The first part of each frame between hosts.

    Every release must be able to read it, or it could not say that it refuses another's version.
    """

    sender: int  # drawn when the process starts
    number: int
    role: str
    link_error: str = msgspec.field(default="", name="trouble")
    identity: Identity | None = None  # in beats
    busy: bool = False  # the tokenizer manager has open requests
    last: bool = False  # its sender is ending


class LinkMonitor:
    """The state of the link from the role before this one: who is sending, and whether anything is wrong."""

    def __init__(self, role: Role, identity: Identity, seconds: float, on_change: Callable[[str], None]) -> None:
        """`on_change` gets each new error, and an empty one when there is none left."""
        [self._neighbour] = [neighbour for neighbour, following in NEXT.items() if following == role]
        self.link_error = f"the {role} has not heard from the {self._neighbour} yet"
        self.idle_seconds = 0.0  # since a frame said that the ring is busy
        self._role = role
        self._identity = identity
        self._seconds = seconds
        self._on_change = on_change
        self._last: Header | None = None  # from the one sender that is listened to
        self._silence = 0.0
        self._rival: int | None = None

    @property
    def busy(self) -> bool:
        return self._last is not None and self._last.busy

    def admits(self, header: Header) -> bool:
        """Whether the frame's messages are for this role to act on."""
        if self._last is None:
            if header.identity is None or self._refuses(header.role, header.identity):
                return False
        elif header.sender != self._last.sender:
            self._note_rival(header)
            return False
        elif header.number != self._last.number + 1:
            self._set(f"messages from the {self._neighbour} to the {self._role} were lost")
        self._last, self._silence = None if header.last else header, 0
        self.idle_seconds = 0 if header.busy else self.idle_seconds
        self._set(header.link_error)
        return not header.link_error

    def tick(self) -> None:
        """As in the watchdog, a pause of this process is not the neighbour's fault."""
        self._silence += BEAT_SECONDS
        self.idle_seconds += BEAT_SECONDS
        if self._last is not None and self._silence > self._seconds:
            self._last = None
            self._set(
                f"the {self._role} has heard nothing from the {self._neighbour} in {self._seconds:g} s (--peer-timeout)"
            )

    def _refuses(self, role: str, identity: Identity) -> bool:
        if role != self._neighbour:
            self._set(f"the {role}'s --ring-next leads to the {self._role}")
        elif differs := difference(self._identity, identity):
            self._set(f"the {self._role} refuses a {role} {differs}")
        else:
            return False
        return True

    def _note_rival(self, header: Header) -> None:
        """If the newcomer took over, two live ones would take turns, and neither could serve."""
        if header.sender != self._rival:
            self._rival = header.sender
            _log.warning("a new %s is ignored until the last one has ended, or --peer-timeout has passed", header.role)

    def _set(self, link_error: str) -> None:
        if link_error != self.link_error:
            self.link_error = link_error
            self._on_change(link_error)
