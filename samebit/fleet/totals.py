"""The fleet's figures as a whole."""

from collections import Counter
from collections.abc import Sequence

from samebit.fleet.replica import Replica
from samebit.protocol.messages import Load

_GAUGES = "running", "waiting", "waiting_tokens", "used_pages"
_COUNTERS = "preemptions", "drafted_tokens", "accepted_tokens", "transferred_tokens", "transfer_failures"


class Totals:
    """The sum of the replicas' loads. Its counters never fall, whichever replicas go."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def take(self, replica: Replica, load: Load) -> None:
        if replica.phase != "joining":  # its first has all that it counted in earlier sessions
            for name in _COUNTERS:
                self._counts[name] += getattr(load, name) - getattr(replica.load, name)
        replica.load = load

    def load(self, replicas: Sequence[Replica], unplaced_choices: int) -> Load:
        sums = {name: sum(getattr(replica.load, name) for replica in replicas) for name in _GAUGES}
        sums["waiting"] += unplaced_choices
        return Load(
            **sums, **self._counts, usage=sum(replica.load.usage for replica in replicas) / (len(replicas) or 1)
        )
