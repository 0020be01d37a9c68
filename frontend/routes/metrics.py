"""GET /metrics, under the names that gateways and autoscalers already read from vLLM and SGLang."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from samebit.base.errors import Unavailable
from samebit.base.metric_families import counter, gauge
from samebit.frontend.transport.context import RouteContext
from samebit.protocol.fingerprint import Fingerprint
from samebit.protocol.messages import Load
from samebit.tokenizer_manager.manager import TokenizerManager


class _Snapshot(Collector):
    """There are metrics without an engine too, since that is when they are wanted most."""

    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._labels = context.meter.labels

    def collect(self) -> Iterator[Metric]:
        try:
            manager = self._context.manager
        except Unavailable:
            manager = None
        yield from self._load(manager.load if manager else Load())
        yield from self._frontend(manager)
        if manager:
            yield from self._engine(manager)
        yield from self._context.meter.registry.collect()

    def _load(self, load: Load) -> Iterator[Metric]:
        for vllm_name, sglang_name, meaning, value in [
            ("num_requests_waiting", "num_queue_reqs", "Choices that wait to run.", load.waiting),
            ("num_requests_running", "num_running_reqs", "Choices in the running batch.", load.running),
            ("kv_cache_usage_perc", "token_usage", "Fraction of the KV pool in use.", load.usage),
        ]:
            yield gauge(f"vllm:{vllm_name}", meaning, value, self._labels)
            yield gauge(f"sglang:{sglang_name}", meaning, value, self._labels)

    def _frontend(self, manager: TokenizerManager | None) -> Iterator[Metric]:
        load_limit = self._context.load_limit
        backlog = sum(stream.unread_tokens for stream in manager.streams) if manager else 0
        for name, meaning, value in [
            ("ready", "1 while /ready is 200.", manager and not (manager.outage or load_limit.draining)),
            ("paused", "1 while a trainer has paused it or taken its pool.", manager and manager.is_halted),
            ("open_requests", "HTTP requests, from their first byte to their last.", load_limit.requests),
            ("stream_backlog_tokens", "Tokens of streams that their clients have not taken yet.", backlog),
        ]:
            yield gauge(f"samebit:{name}", meaning, float(value or 0), self._labels)

    def _engine(self, manager: TokenizerManager) -> Iterator[Metric]:
        """The scheduler's counters are among these, since a 0 in their place would look like a reset."""
        info, load = manager.runner_info, manager.load
        for name, meaning, total in [
            ("num_preemptions", "Choices that lost their pages.", load.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens that speculation guessed.", load.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Guesses that were right, and saved a step.", load.accepted_tokens),
        ]:
            yield counter(f"vllm:{name}", meaning, total, self._labels)

        for prefix, size, count in ("vllm", "block_size", "num_gpu_blocks"), ("sglang", "page_size", "num_pages"):
            labels = {"engine": "0", size: str(info.page_size), count: str(info.kv_pages)}
            if prefix == "vllm":
                labels["kv_cache_size_tokens"] = str(info.kv_pages * info.page_size)
            yield gauge(f"{prefix}:cache_config_info", "The KV pool's shape, in the labels.", 1, labels)
        arithmetic = {"version": self._context.version, "kernels": info.kernels, "dtype": info.dtype}
        fingerprint = Fingerprint.parse(manager.commands.state.system_fingerprint)
        assert fingerprint is not None
        # Not the weights' digest, which would start a new series with each update.
        arithmetic |= {name: str(getattr(fingerprint, name)) for name in ("arithmetic", "device", "config_digest")}
        arithmetic["card"] = info.card
        yield gauge("samebit:arithmetic_info", "What computes, in the labels.", 1, self._labels | arithmetic)


async def metrics(http: web.Request, context: RouteContext) -> web.Response:
    registry = CollectorRegistry()
    registry.register(_Snapshot(context))
    body = generate_latest(registry)
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
