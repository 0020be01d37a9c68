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

    def needs(self, replica: Replica) -> bool:
        return replica is self._gathering

    def carry_out(self, action: Action) -> _Job:
        match action:
            case Ping():
                calls = [replica.call(action) for replica in self._commanded()]
                while not (any(call.result for call in calls) or all(call.over for call in calls)):
                    yield
                return _message((yield from answers(call for call in calls if call.over))[0])
            case Pause() | ResetCache() | ReleaseMemory() | ResumeMemory():
                return (yield from self._on_all(action))
            case Continue():
                return (yield from self._continue())
        return (yield from self._through_leader(action))

    def _continue(self) -> _Job:
        """As on one server, the pause ends even if its update has failed."""
        try:
            closed = yield from self._through_leader(EndPause())
        except RequestError as error:
            closed = f"The weights did not change, because {error}."
        return f"{closed} {(yield from self._on_all(Continue()))}".lstrip()

    def _on_all(self, action: Action) -> _Job:
        results = yield from answers([replica.call(action) for replica in self._commanded()])
        paused, released = results[0].state.paused, any(result.state.released for result in results)
        self._members.state = replace(self._members.state, paused=paused, released=released)
        self._members.has_halted |= self._members.state.halted
        return _message(min(results, key=lambda result: result.ok))

    def _through_leader(self, action: Action) -> _Job:
        commanded, state = self._commanded(), self._members.state
        leader = self._leader = self._leader if self._leader and self._leader in commanded else commanded[0]
        if isinstance(action, EndUpdate | EndPause) and self._gathering not in (None, leader):
            self._gathering = None
            raise InvalidRequest(_BUCKETS_LOST)
        call = leader.call(action, (state.updates, state.changes))
        while not call.over:
            yield
        if (result := call.result) is None:
            raise Unavailable(f"replica {leader.name} left during the call, and nothing has changed; send it again")
        if result.holds_buckets or leader is self._gathering:
            self._gathering = leader if result.holds_buckets else None
        if result.staged:
            yield from self._commit(call, result, folder_first=isinstance(action, UpdateFromDisk))
        return _message(result)

    def _commit(self, first: Call, result: CommandResult, folder_first: bool) -> Generator[None, None, None]:
        assert result.staged is not None
        members, target, calls = self._members, result.staged, [first]
        try:
            is_behind = result.state.system_fingerprint != members.state.system_fingerprint
            if is_behind and target.updates == result.state.updates:  # only new weights make up for lost ones
                raise Unavailable(members.outage)
            others = [replica for replica in self._commanded() if replica is not first.replica]
            calls += yield from stage(Stage(target, None, folder_first), [first.replica], others)
            for call in calls:
                _check_staged(call, target)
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

    def _commanded(self) -> list[Replica]:
        """If the weights were lost with the last replica, those that wait for them take an update."""
        if replicas := self._members.holders() or self._members.candidates():
            return replicas
        raise Unavailable(self._members.outage)


def _check_staged(call: Call, target: State) -> None:
    assert call.result is not None
    if call.result.staged != target:
        cause = call.result.message or "an adapter has gone with the replica that had it"
        raise InvalidRequest(f"no replica has changed, because replica {call.replica.name} failed: {cause}")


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
