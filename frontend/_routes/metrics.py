"""GET /metrics, under the names that gateways and autoscalers already read from vLLM and SGLang."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebit.frontend._service import Service
from samebit.tokenizer_manager._manager import TokenizerManager


class _Snapshot(Collector):
    def __init__(self, manager: TokenizerManager, model_name: str) -> None:
        self._load, self._ready = manager.load, manager.ready
        self._labels = {"engine": "0", "model_name": model_name}

    def collect(self) -> Iterator[Metric]:
        load, pages, page_size = self._load, self._ready.kv_pages, self._ready.page_size
        for vllm_name, sglang_name, meaning, value in [
            ("num_requests_waiting", "num_queue_reqs", "Choices that wait to run.", load.waiting),
            ("num_requests_running", "num_running_reqs", "Choices in the running batch.", load.running),
            ("kv_cache_usage_perc", "token_usage", "Fraction of the KV pool in use.", load.used_pages / pages),
        ]:
            yield _gauge(f"vllm:{vllm_name}", meaning, value, self._labels)
            yield _gauge(f"sglang:{sglang_name}", meaning, value, self._labels)

        for prefix, size_label, count_label in (
            ("vllm", "block_size", "num_gpu_blocks"),
            ("sglang", "page_size", "num_pages"),
        ):
            labels = {"engine": "0", size_label: str(page_size), count_label: str(pages)}
            yield _gauge(f"{prefix}:cache_config_info", "The KV pool's shape, in the labels.", 1, labels)

        for name, meaning, count in [
            ("num_preemptions", "Choices that lost their pages.", load.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens that speculation guessed.", load.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Guesses that were right, and saved a step.", load.accepted_tokens),
        ]:
            counter = CounterMetricFamily(f"vllm:{name}", meaning, labels=[*self._labels])
            counter.add_metric([*self._labels.values()], count)
            yield counter


def _gauge(name: str, meaning: str, value: float, labels: dict[str, str]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[*labels])
    gauge.add_metric([*labels.values()], value)
    return gauge


async def metrics(http: web.Request, service: Service) -> web.Response:
    registry = CollectorRegistry()
    registry.register(_Snapshot(service.manager, service.settings.model_name))
    body = generate_latest(registry)
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
