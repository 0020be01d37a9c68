"""The fleet, with no sockets and no clock: the tokenizer manager's messages in, and its replicas', and the same out."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable

from msgspec.structs import replace

from samebit.base.errors import RequestError, Unavailable
from samebit.config.settings import ReplicaMode
from samebit.fleet.commands import CHANGE_NOTHING, Coordinator
from samebit.fleet.dispatch import Dispatcher, OfRequest
from samebit.fleet.joining import catch_up, takes_precedence
from samebit.fleet.members import Members
from samebit.fleet.replica import Replica
from samebit.fleet.totals import Totals
from samebit.protocol.commands import Action
from samebit.protocol.fingerprint import Fingerprint
from samebit.protocol.messages import (
    Abort,
    Command,
    CommandResult,
    Commit,
    Failed,
    FlushCache,
    Generate,
    Hello,
    Load,
    Ready,
    Stage,
    State,
    ToManager,
    ToScheduler,
)

_Job = Generator[None, None, None]
_FIRST_RETRY, _LAST_RETRY = 4, 256  # ticks, until replicas that could not get the weights try again
_UNASKED = -1  # the number of a result that only tells of a new state
_log = logging.getLogger(__name__)


class Fleet:
    """The replicas, as the one ring that the tokenizer manager talks to. Its one session outlasts any of them.

    The manager calls `send`, and gets its messages through `deliver`. The other calls are for whatever links the
    replicas. Ready comes when `quorum` of them serve.
    """

    def __init__(self, deliver: Callable[[list[ToManager]], None], quorum: int = 1) -> None:
        self.members = Members()
        self.dispatcher = Dispatcher(lambda: self.members.in_phase("serving"), lambda one: self._outbox.append(one))
        self.is_open = False
        self.losses = 0
        self._coordinator = Coordinator(self.members, self.dispatcher.adapters_in_use, self._on_commit)
        self._totals = Totals()
        self._deliver = deliver
        self._quorum = quorum
        self._hello: Hello | None = None
        self._outbox: list[ToManager] = []
        self._queued: deque[_Job] = deque()  # the first is under way
        self._unqueued: list[_Job] = []
        self._retry_in, self._retry_after = 0, _FIRST_RETRY  # ticks until joining replicas are tried, and the next wait

    @property
    def load(self) -> Load:
        return self._totals.load(self.members.in_phase("serving"), self.dispatcher.unplaced_choices)

    def send(self, messages: Iterable[ToScheduler]) -> None:
        for message in messages:
            match message:
                case Generate():
                    self._add(message)
                case Abort() if request := self.dispatcher.requests.get(message.request):
                    self.dispatcher.abort(request)
                case FlushCache():
                    self.dispatcher.router.forget_caches()
                    for replica in self.members.in_phase("serving"):
                        replica.send([message])
                case Command(number, action) if not isinstance(action, Stage | Commit):
                    jobs = self._unqueued if isinstance(action, CHANGE_NOTHING) else self._queued
                    jobs.append(self._command(number, action))
                case Hello():
                    self._hello = message
                    for replica in self.members.replicas:
                        self._greet(replica)
        self._settle()

    def join(self, name: str, mode: ReplicaMode, send: Callable[[list[ToScheduler]], object]) -> Replica:
        self.members.replicas.append(replica := Replica(name, mode, send))
        self._greet(replica)
        return replica

    def receive(self, replica: Replica, messages: Iterable[ToManager]) -> None:
        if replica.phase == "gone":
            return
        for message in messages:
            if not replica.is_ready:  # the link keeps its order, so all before the answer is of earlier sessions
                if isinstance(message, Ready) and replica.take_ready(message):
                    self._retry_soon()
            elif isinstance(message, OfRequest):
                self.dispatcher.receive(replica, message)
            elif isinstance(message, Load):
                self._totals.take(replica, message)
            elif isinstance(message, CommandResult):
                replica.take_result(message)
        self._settle()

    def drain(self, replica: Replica) -> None:
        """Its work moves as soon as another can take it, and it has gone when nothing needs it any more."""
        replica.leaving = True
        self._settle()

    def lose(self, replica: Replica, reason: str) -> None:
        """It has died, or cannot be reached. One that was leaving has only run out of time."""
        if replica.phase != "gone":
            _log.warning("replica %s is lost: %s", replica.name, reason)
            self.losses += not replica.leaving
            self._remove(replica, reason, died=not replica.leaving)
            self._settle()

    def tick(self) -> None:
        """To be called once in a beat's time."""
        self.dispatcher.blame.tick()
        self._retry_in = max(0, self._retry_in - 1)
        self._settle()

    def _greet(self, replica: Replica) -> None:
        if self._hello:
            replica.send([replace(self._hello, session=replica.session)])

    def _add(self, request: Generate) -> None:
        """Its adapter's name stands for the weights that it has now, on whichever replica the request runs later."""
        pinned = next((one for one in self.members.state.adapters if one.name == request.adapter), None)
        if pinned or request.adapter is None:
            return self.dispatcher.add(replace(request, pinned_adapter=pinned))
        reason = f"no adapter is loaded as {request.adapter!r}"
        self._outbox.append(Failed(request.request, request.first_choice, reason, by_request=True))

    def _settle(self) -> None:
        """Does all that the last event has made possible."""
        self._drain_leavers()
        if not (self._retry_in or self._queued):
            self._queued.append(self._admit())
        self._unqueued = [job for job in self._unqueued if not _resume(job)]
        while self._queued and _resume(self._queued[0]):
            self._queued.popleft()
            if not self._retry_in:  # or a trainer that never rests would keep them out
                self._queued.appendleft(self._admit())
        if self.dispatcher.requests and (outage := self.members.outage):
            for request in list(self.dispatcher.requests.values()):
                self.dispatcher.fail(request, outage, unavailable=True)
        self.dispatcher.place()
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            self._deliver(outbox)

    def _command(self, number: int, action: Action) -> _Job:
        try:
            message = yield from self._coordinator.carry_out(action)
            if self.members.outage and not isinstance(action, CHANGE_NOTHING):  # it may have brought what was lost
                yield from self._admit()
            self._outbox.append(CommandResult(number, True, message, self.members.state))
        except RequestError as error:
            unavailable = isinstance(error, Unavailable)
            self._outbox.append(CommandResult(number, False, str(error), self.members.state, unavailable=unavailable))

    def _admit(self) -> _Job:
        members = self.members
        self._retry_in, self._retry_after = self._retry_after, min(_LAST_RETRY, 2 * self._retry_after)
        joining = [replica for replica in members.in_phase("joining") if replica.is_ready and not replica.leaving]
        if not joining:
            return
        joining.sort(key=lambda replica: replica.state.changes, reverse=True)
        if not members.is_founded:
            members.found(joining[0])
        elif first := next((replica for replica in joining if takes_precedence(replica, members)), None):
            self._adopt(first)
        problems = {replica: replica.problem for replica in joining}
        for replica in joining:
            if mismatch := members.mismatch(replica):
                replica.problem = f"is refused, since it has {mismatch}"
        for replica in (yield from catch_up(members.candidates(), members, self.dispatcher.adapters_in_use)):
            self._start_serving(replica)
        for replica, before in problems.items():
            if replica.problem not in ("", before):
                _log.warning("replica %s %s", replica.name, replica.problem)

    def _adopt(self, replica: Replica) -> None:
        """Those that serve another state have to catch up."""
        old, new = self.members.state, replica.state
        for other in self.members.holders():
            other.phase = "joining"
            self.dispatcher.take_from(other, died=False)
        halts = old if self.members.has_halted else new
        self.members.state = replace(new, paused=halts.paused, released=halts.released)
        if replica.state == self.members.state:  # at once, so that no open request finds the fleet empty
            self._start_serving(replica)
        before, now = Fingerprint.parse(old.system_fingerprint), Fingerprint.parse(new.system_fingerprint)
        if before and now and before != now:
            changes = " and ".join(now.differences(before))
            _log.warning(
                "the fleet takes %s from replica %s: its fingerprint was %s, and is %s",
                changes,
                replica.name,
                before,
                now,
            )

    def _start_serving(self, replica: Replica) -> None:
        members = self.members
        replica.phase, replica.problem = "serving", ""
        _log.info("replica %s is serving weight version %s", replica.name, members.state.weight_version)
        self.dispatcher.share_with(replica)
        if self.is_open:
            self._outbox.append(CommandResult(_UNASKED, True, "", members.state))
        elif self._hello and len(serving := members.in_phase("serving")) >= self._quorum:
            self.is_open = True
            smallest = min(serving, key=lambda one: one.pool_tokens).ready.runner_info
            self._outbox.append(Ready(self._hello.session, smallest, members.state))

    def _on_commit(self, state: State) -> None:
        if state.system_fingerprint != self.members.state.system_fingerprint:
            self.dispatcher.router.forget_caches()
        self.members.state, self.members.has_changed = state, True
        self._retry_soon()

    def _drain_leavers(self) -> None:
        members = self.members
        for replica in [replica for replica in members.replicas if replica.leaving]:
            others = [other.pool_tokens for other in members.in_phase("serving") if not other.leaving]
            if replica.phase == "serving" and others and max(others) >= self.dispatcher.longest_on(replica):
                replica.phase = "draining"
                self.dispatcher.take_from(replica, died=False)
            # If it alone has what a trainer has sent, it waits for a successor.
            is_needed = replica.phase == "serving" and (self.dispatcher.has_work_for(replica) or members.state.changes)
            if not (is_needed or self._queued or self._coordinator.needs(replica)):
                _log.info("replica %s has left", replica.name)
                self._remove(replica, "it has shut down", died=False)

    def _remove(self, replica: Replica, reason: str, died: bool) -> None:
        replica.phase = "gone"
        self.members.replicas.remove(replica)
        self.members.last_error = f"replica {replica.name} was the last, and {reason}"
        # While the fleet is halted, no request has run.
        self.dispatcher.take_from(replica, died and self.is_open and not self.members.state.halted)
        self._retry_soon()

    def _retry_soon(self) -> None:
        self._retry_in, self._retry_after = 0, _FIRST_RETRY


def _resume(job: _Job) -> bool:
    """Returns whether it has ended."""
    return bool(next(job, True))
