"""The metrics that change with every token."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from samebit.base.metric_families import counter


class TokenMetrics(Collector):
    """The count of output tokens, and a histogram of the waits between them.

    They are plain numbers, since the library's own take locks and search the buckets one by one.
    """

    def __init__(self, labels: dict[str, str], bounds: Sequence[float]) -> None:
        self.tokens = 0
        self._labels = labels
        self._bounds = [*map(float, bounds), float("inf")]
        self._counts = [0] * len(self._bounds)
        self._seconds = 0.0

    def waited(self, seconds: float, tokens: int) -> None:
        """Tokens that were held back together share the wait."""
        self._counts[bisect.bisect_left(self._bounds, seconds / tokens)] += tokens
        self._seconds += seconds

    def collect(self) -> Iterator[Metric]:
        yield counter("vllm:generation_tokens", "Tokens of all choices.", self.tokens, self._labels)
        names, values = [*self._labels], [*self._labels.values()]
        meaning = "For each later token, since the one before it."
        histogram = HistogramMetricFamily("vllm:inter_token_latency_seconds", meaning, labels=names)
        bounds = map(floatToGoString, self._bounds)
        histogram.add_metric(values, [*zip(bounds, itertools.accumulate(self._counts), strict=True)], self._seconds)
        yield histogram
