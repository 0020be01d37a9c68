"""Metrics of one series each, for the collectors that read a value when they are scraped."""

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric


def counter(name: str, meaning: str, total: float, labels: dict[str, str]) -> Metric:
    return _with_value(CounterMetricFamily(name, meaning, labels=[*labels]), total, labels)


def gauge(name: str, meaning: str, value: float, labels: dict[str, str]) -> Metric:
    return _with_value(GaugeMetricFamily(name, meaning, labels=[*labels]), value, labels)


def _with_value(family: CounterMetricFamily | GaugeMetricFamily, value: float, labels: dict[str, str]) -> Metric:
    family.add_metric([*labels.values()], value)
    return family
