"""The metrics of a fleet and of each replica. They are there before any replica has joined."""

import typing
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebit.base.metric_families import counter
from samebit.config.settings import ReplicaMode
from samebit.fleet.fleet import Fleet
from samebit.fleet.replica import Replica

_OF_EACH_REPLICA: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, Callable[[Replica], float]]] = [
    (GaugeMetricFamily, "serving", "1 while it is given requests.", lambda one: float(one.phase == "serving")),
    (GaugeMetricFamily, "running_choices", "Choices in its running batch.", lambda one: one.load.running),
    (GaugeMetricFamily, "waiting_choices", "Choices that wait to run on it.", lambda one: one.load.waiting),
    (GaugeMetricFamily, "kv_usage", "Fraction of its KV pool in use.", lambda one: one.load.usage),
    (CounterMetricFamily, "generation_tokens", "Tokens of its choices.", lambda one: one.output_tokens),
]


class FleetMetrics(Collector):
    """Reads the fleet at each scrape."""

    def __init__(self, fleet: Fleet, labels: dict[str, str]) -> None:
        self._fleet = fleet
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_whole()
        yield from self._of_each()

    def _of_the_whole(self) -> Iterator[Metric]:
        fleet, load, dispatcher = self._fleet, self._fleet.load, self._fleet.dispatcher
        for name, meaning, total in [
            ("replica_losses", "Replicas that died or were cut off.", fleet.losses),
            ("moved_choices", "Choices that went on elsewhere after a loss or a drain.", dispatcher.moved_choices),
            ("crashing_requests", "Requests that failed after two replicas had died.", dispatcher.crashing_requests),
            ("transferred_tokens", "Tokens whose pages came from another replica.", load.transferred_tokens),
            ("transfer_failures", "Transfers of pages that were lost, and computed again.", load.transfer_failures),
        ]:
            yield counter(f"samebit:{name}", meaning, total, self._labels)
        counts = GaugeMetricFamily("samebit:replicas", "Replicas.", labels=[*self._labels, "phase", "mode"])
        for phase in "serving", "joining", "draining":
            for mode in typing.get_args(ReplicaMode):
                count = sum(replica.mode == mode for replica in fleet.members.in_phase(phase))
                counts.add_metric([*self._labels.values(), phase, mode], count)
        yield counts

    def _of_each(self) -> Iterator[Metric]:
        for kind, name, meaning, read in _OF_EACH_REPLICA:
            family = kind(f"samebit:replica_{name}", meaning, labels=[*self._labels, "replica", "mode"])
            for replica in self._fleet.members.replicas:
                family.add_metric([*self._labels.values(), replica.name, replica.mode], read(replica))
            yield family
