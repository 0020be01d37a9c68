"""A trainer's commands, carried out on a fleet.

One replica, the *leader*, takes all that brings weights or adapters: it alone reads a trainer's tensors or joins its
group. What would change is only staged there. The others stage the same, and then all commit it, or none does.
"""

from collections.abc import Callable, Generator, Iterable

from msgspec.structs import replace

from samebit.base.errors import InvalidRequest, RequestError, Unavailable
from samebit.fleet.members import Members
from samebit.fleet.replica import Call, Replica
from samebit.fleet.staging import stage
from samebit.protocol.commands import (
    Action,
    BeginUpdate,
    Continue,
    EndPause,
    EndUpdate,
    GetHashes,
    JoinGroup,
    LeaveGroup,
    Pause,
    Ping,
    RefuseBucket,
    ReleaseMemory,
    ResetCache,
    ResumeMemory,
    UpdateFromDisk,
    UpdateFromGroup,
)
from samebit.protocol.messages import CommandResult, Commit, Stage, State

CHANGE_NOTHING = (Ping, GetHashes, JoinGroup, LeaveGroup, RefuseBucket)
"""These need not wait for their turn. All others are carried out one at a time."""

_Job = Generator[None, None, str]
_BUCKETS_LOST = "the replica that had this update's buckets has left, so none of it is served; send it again"


class Coordinator:
    """Makes each command a job, which is resumed until it returns what to tell the caller, or raises RequestError."""

    def __init__(
        self, members: Members, in_use: Callable[[], tuple[str, ...]], on_commit: Callable[[State], None]
    ) -> None:
        self._members = members
        self._in_use = in_use
        self._on_commit = on_commit
        self._leader: Replica | None = None
        self._gathering: Replica | None = None  # the one that holds buckets which are not served yet

    def carry_out(self, action: Action) -> _Job:
        match action:
            case Pause() | ResetCache() | ReleaseMemory() | ResumeMemory():
                return (yield from self._on_all(action))
            case Continue():
                return (yield from self._continue())
            case EndUpdate() if self._buckets_are_lost():
                raise InvalidRequest(_BUCKETS_LOST)
        return (yield from self._through_leader(action))

    def _continue(self) -> _Job:
        """As on one server, the pause ends even if its update has failed."""
        try:
            if self._buckets_are_lost():
                raise InvalidRequest(_BUCKETS_LOST)
            closed = yield from self._through_leader(EndPause())
        except RequestError as error:
            closed = f"The weights did not change, because {error}."
        return f"{closed} {(yield from self._on_all(Continue()))}".lstrip()

    def _on_all(self, action: Action) -> _Job:
        results = yield from answers([replica.call(action) for replica in self._commanded()])
        paused, released = results[0].state.paused, any(result.state.released for result in results)
        self._members.state = replace(self._members.state, paused=paused, released=released)
        return _message(min(results, key=lambda result: result.ok))

    def _through_leader(self, action: Action) -> _Job:
        commanded = self._commanded()
        leader = self._leader = self._leader if self._leader and self._leader in commanded else commanded[0]
        [result] = yield from answers([call := leader.call(action)])
        if isinstance(action, EndUpdate) or (result.staged and result.staged.updates > result.state.updates):
            self._gathering = None
        elif result.ok and isinstance(action, BeginUpdate | UpdateFromGroup):
            self._gathering = leader
        if result.staged:
            yield from self._commit(call, result, folder_first=isinstance(action, UpdateFromDisk))
        return _message(result)

    def _commit(self, first: Call, result: CommandResult, folder_first: bool) -> Generator[None, None, None]:
        assert result.staged is not None
        members, target, calls = self._members, result.staged, [first]
        try:
            is_behind = result.state.system_fingerprint != members.state.system_fingerprint
            if is_behind and target.updates == result.state.updates:
                raise Unavailable(members.outage)
            others = [replica for replica in self._commanded() if replica is not first.replica]
            calls += yield from stage(Stage(target, None, folder_first), [first.replica], others)
            for call in calls:
                if call.result and not call.result.ok:
                    raise InvalidRequest(
                        f"no replica has changed, because {call.replica.name} failed: {call.result.message}"
                    )
            if not (calls := [call for call in calls if call.replica.phase != "gone"]):
                raise Unavailable("the replicas have left, and nothing has changed")
        except RequestError:
            for call in calls:
                call.replica.call(Commit(None))
            raise
        # A replica gets this ahead of any request that is placed from now on.
        commits = [call.replica.call(Commit(call.number, self._in_use())) for call in calls]
        self._on_commit(replace(target, paused=members.state.paused, released=members.state.released))
        yield from answers(commits)

    def _buckets_are_lost(self) -> bool:
        """It says so once."""
        if lost := bool(self._gathering and self._gathering.phase == "gone"):
            self._gathering = None
        return lost

    def _commanded(self) -> list[Replica]:
        """If the weights were lost with the last replica, those that wait for them take an update."""
        if (
            replicas := self._members.in_phase("serving") + self._members.in_phase("draining")
            or self._members.candidates()
        ):
            return replicas
        raise Unavailable(self._members.outage)


def answers(calls: Iterable[Call]) -> Generator[None, None, list[CommandResult]]:
    """Waits for them. There is at least one."""
    calls = list(calls)
    while not all(call.over for call in calls):
        yield
    if results := [call.result for call in calls if call.result]:
        return results
    raise Unavailable("the replica left during the call, which may have taken effect")


def _message(result: CommandResult) -> str:
    if not result.ok:
        raise InvalidRequest(result.message)
    return result.message
