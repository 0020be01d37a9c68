"""How a replica that has joined comes to serve: it is brought to the fleet's state, or rarely the fleet to its."""

import contextlib
from collections.abc import Callable, Generator

from msgspec.structs import replace

from samebit.base.errors import Unavailable
from samebit.fleet.commands import answers
from samebit.fleet.members import Members
from samebit.fleet.replica import Replica
from samebit.fleet.staging import stage
from samebit.protocol.commands import Continue, Pause, ReleaseMemory, ResumeMemory
from samebit.protocol.messages import Commit, Stage, State


def takes_precedence(replica: Replica, members: Members) -> bool:
    """Whether its state is to replace the fleet's.

    A tokenizer manager that was restarted must not undo a trainer's work because a new replica was the first to join.
    And a fleet that was never changed, and has lost all its replicas, serves whatever the next one has.
    """
    if members.has_changed or members.other_flags(replica):
        return False
    is_empty = not members.holders()
    return (is_empty and not members.state.changes) or (
        replica.state.changes > members.state.changes and not members.mismatch(replica)
    )


def catch_up(
    replicas: list[Replica], members: Members, in_use: Callable[[], tuple[str, ...]]
) -> Generator[None, None, list[Replica]]:
    """No command may run beside it. Returns those that now have the state, and gives the others their `problem`."""
    sources = members.holders()
    calls = yield from stage(Stage(members.state, None, in_use=in_use()), sources, replicas)
    commits = []
    for call in calls:
        assert call.result is not None
        if call.result.staged:
            commits.append(call.replica.call(Commit(call.number, in_use())))
        else:
            version, cause = members.state.weight_version, call.result.message
            cure = "" if sources else "; a trainer has to send them again"
            call.replica.problem = f"cannot get the weights of version {version} ({cause}){cure}"
    with contextlib.suppress(Unavailable):
        yield from answers(commits)
        yield from answers(
            call.replica.call(action) for call in commits for action in _halts(call.replica, members.state)
        )
    arrived = [call.replica for call in commits if call.replica.phase != "gone"]
    if arrived and all(source.phase == "gone" for source in sources):  # then adapters may have been lost
        members.state = replace(members.state, adapters=max((one.state.adapters for one in arrived), key=len))
    for replica in arrived:
        replica.problem = "" if replica.state == members.state else "could not take the fleet's adapters, or its pool"
    return [replica for replica in arrived if not replica.problem]


def _halts(replica: Replica, state: State) -> list[Pause | Continue | ReleaseMemory | ResumeMemory]:
    actions: list[Pause | Continue | ReleaseMemory | ResumeMemory] = []
    if replica.state.paused != state.paused:
        actions.append(Pause(state.paused) if state.paused else Continue())
    if replica.state.released != state.released:
        actions.append(ReleaseMemory() if state.released else ResumeMemory())
    return actions
