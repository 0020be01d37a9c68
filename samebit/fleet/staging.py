"""The first phase of a fleet's two-phase commit: a state spreads from replica to replica, and none serves it yet."""

from collections import deque
from collections.abc import Generator, Iterable

from msgspec.structs import replace

from samebit.fleet.replica import Call, Replica
from samebit.protocol.messages import Stage


def stage(order: Stage, sources: Iterable[Replica], replicas: Iterable[Replica]) -> Generator[None, None, list[Call]]:
    """Has the replicas stage the state that the sources have. Returns the call of each one that is still there.

    A source gives to one replica at a time, and each that has the state becomes a source. So 64 take six rounds.
    """
    holders, waiting = list(sources), deque(replicas)
    running: dict[Call, Replica | None] = {}  # with its source
    ended = []
    while True:
        for call in [call for call in running if call.over]:
            source = running.pop(call)
            if call.result and call.result.ok:
                holders.append(call.replica)
                ended.append(call)
            elif call.result and source and source.phase == "gone":
                waiting.append(call.replica)
            else:
                ended.append(call)
        holders = [holder for holder in holders if holder.phase != "gone"]
        free = [holder for holder in holders if order.folder_first or holder not in running.values()]
        while waiting and (free or not holders):
            if (replica := waiting.popleft()).phase != "gone":
                source = free[-1] if free else None
                running[replica.call(replace(order, source=source.ready.address if source else None))] = source
                free = free if order.folder_first else free[:-1]
        if not running:
            return [call for call in ended if call.replica.phase != "gone"]
        yield
