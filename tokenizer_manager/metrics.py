"""Counts and times what passes through the tokenizer manager, under vLLM's names where it has any."""

import time
import typing
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from samebit.base.generation import FinishReason
from samebit.protocol.messages import Chunk, Prefilled
from samebit.tokenizer_manager.stream import OutputStream
from samebit.tokenizer_manager.token_metrics import TokenMetrics

# From a token on a GPU to a long rollout on a CPU.
_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)] + [1000, 3600]
CAUSES = {400: "invalid", 401: "denied", 403: "denied", 404: "not_found", 405: "not_found", 408: "slow_client"}
CAUSES |= {413: "too_large", 429: "overloaded", 499: "disconnected", 500: "internal", 503: "unavailable"}


class Meter:
    """The metrics of requests and tokens.

    It lasts as long as the process. Every series exists from the start, so that its first event shows as a rise.
    """

    def __init__(self, model_name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.registry = CollectorRegistry()
        self.labels = {"engine": "0", "model_name": model_name}

        def family(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Callable[..., Any]:
            made = kind(name, meaning, [*self.labels, *labels], registry=self.registry, **options)
            return lambda *values: made.labels(*self.labels.values(), *values)

        def counter(name: str, meaning: str) -> Any:
            return family(Counter, f"vllm:{name}", meaning)()

        def seconds(name: str, meaning: str) -> Any:
            return family(Histogram, f"vllm:{name}_seconds", meaning, buckets=_SECONDS)()

        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not. Each prompt counts once.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens that were looked for in the cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens that were found there.")
        self._queue = seconds("request_queue_time", "For each prompt, until it first ran.")
        self._prefill = seconds("request_prefill_time", "For each prompt, from then until it was computed.")
        self._first_token = seconds("time_to_first_token", "For each choice, until it released a token.")
        self._whole = seconds("e2e_request_latency", "For each choice that was not aborted, until it finished.")
        finished = family(Counter, "vllm:request_success", "Choices that finished.", "finished_reason")
        self._finished = {reason: finished(reason) for reason in typing.get_args(FinishReason)}
        errors = family(Counter, "samebit:request_errors", "HTTP requests that were refused or cut short.", "cause")
        self._errors = {cause: errors(cause) for cause in CAUSES.values()}
        self._output = TokenMetrics(self.labels, _SECONDS)
        self.registry.register(self._output)

    def prefilled(self, stream: OutputStream, prefilled: Prefilled) -> None:
        length = len(stream.choices[prefilled.first_choice].prompt.tokens)
        self._prompt_tokens.inc(length)
        self._queries.inc(length)
        self._hits.inc(min(prefilled.cached_tokens, length))  # the rest are of an output that was given
        self._prefill.observe(prefilled.seconds)
        self._queue.observe(max(0, self.clock() - stream.began - prefilled.seconds))

    def released(self, stream: OutputStream, chunk: Chunk, now: float) -> None:
        choice, tokens = stream.choices[chunk.choice], len(chunk.tokens)
        self._output.tokens += tokens
        if choice.last_token_at is None and tokens:
            self._first_token.observe(now - stream.began)
            stream.first_token_at, tokens = stream.first_token_at or now, tokens - 1
        if tokens:
            self._output.waited(now - (choice.last_token_at or now), tokens)
        choice.last_token_at = now
        if chunk.finish_reason:
            self._finished[chunk.finish_reason].inc()
            self._whole.observe(now - stream.began)

    def aborted(self, choices: int) -> None:
        self._finished["abort"].inc(choices)

    def failed(self, cause: str) -> None:
        self._errors[cause].inc()
