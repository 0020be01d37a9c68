"""The frame that the OpenAI routes and the token route share: a head, choices and usage, whole or as events."""

import abc
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import msgspec
from aiohttp import web

from samebit.base.errors import InvalidRequest
from samebit.base.generation import TokenResult
from samebit.frontend.dialects.arrays import as_int32, as_npy
from samebit.frontend.dialects.logprobs import ranked
from samebit.frontend.dialects.provenance import provenance
from samebit.frontend.dialects.sampling_masks import id_lists, supports_of
from samebit.frontend.transport.responses import (
    Json,
    encode_each,
    floored,
    framed,
    frames,
    off_loop_if,
    rendered,
    send_events,
    send_json,
)
from samebit.protocol.messages import Chunk
from samebit.tokenizer_manager.stream import OutputStream

Label = Callable[[int], str]
id_label: Label = "token_id:{}".format


class StreamOptions(msgspec.Struct, frozen=True):
    """OpenAI's `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False

    def check(self, stream: bool) -> None:
        if not stream and (self.include_usage or self.continuous_usage_stats):
            raise InvalidRequest("stream_options needs stream to be true", "stream_options")


class Answer(abc.ABC):
    """A response in OpenAI's frame. Each route's subclass renders a choice.

    A streamed event's choice and a whole response's choice are the same rendering of a chunk.
    """

    def __init__(self, stream: OutputStream, head: Json, sglext: bool = False) -> None:
        """`sglext` is where SGLang puts the first choice's routed experts."""
        self.stream = stream
        self._sglext_routes = stream.choices[0].routes if sglext else None
        self._head = head | {"model": adapter} if (adapter := stream.choices[0].adapter) else head
        self._fingerprints: set[str | None] = set()  # of the chunks so far

    @abc.abstractmethod
    def choice(self, chunk: Chunk) -> Json: ...

    def streamed_choices(self, chunks: list[Chunk]) -> Iterator[tuple[Chunk, Json]]:
        return ((chunk, self.choice(chunk)) for chunk in chunks)

    def prompt_fields(self) -> Json:
        """They stand at the top of the whole response, and of a stream's first event."""
        return {}

    async def send(self, http: web.Request, streamed: bool, options: StreamOptions) -> web.StreamResponse:
        if streamed:
            return await send_events(http, self.events(options))
        return await send_json(http, await rendered(self.stream, self._whole))

    async def events(self, options: StreamOptions) -> AsyncIterator[bytes]:
        continuous, first = options.include_usage and options.continuous_usage_stats, True

        def event(chunk: Chunk, choice: Json) -> Json:
            nonlocal first
            once, first = self.prompt_fields() if first else {}, False
            return self._head | {"choices": [choice], "usage": self._own_usage(chunk) if continuous else None} | once

        def events_of(chunks: list[Chunk]) -> Iterator[Json]:
            self._sign(chunks)
            yield from (event(*pair) for pair in self.streamed_choices(chunks))

        async for batch in framed(self.stream, events_of):
            yield batch
        if self._sglext_routes:
            yield await off_loop_if(True, lambda: frames([self._head | {"choices": []} | self._sglext()]))
        if options.include_usage:
            yield frames([self._head | {"choices": [], "usage": self._total_usage()}])

    def ending(self, chunk: Chunk) -> Json:
        """The fields that a choice has on each of these routes."""
        choice = self.stream.choices[chunk.choice]
        fields = {
            "finish_reason": chunk.finish_reason,
            "stop_reason": chunk.stop_reason,
            "seed": choice.seed,
            "token_bounds": (chunk.start, chunk.end),
            **provenance(chunk, choice),
        }
        if choice.routes and chunk.finish_reason:
            fields["routed_experts"] = as_npy(choice.routes.array())
        if choice.params.return_sampling_mask:
            fields["sampling_mask"] = id_lists(supports_of(chunk.results))
        if choice.params.return_entropy:
            fields["entropy"] = [result.entropy for result in chunk.results]
            if choice.begins_with(chunk) and choice.scores:
                fields["prompt_entropy"] = [result.entropy for result in choice.prompt_results]
        return fields

    def _sglext(self) -> Json:
        return {"sglext": {"routed_experts": as_int32(self._sglext_routes.array())}} if self._sglext_routes else {}

    def _sign(self, chunks: list[Chunk]) -> None:
        """An event's fingerprint holds for those before it too, since clients that join a stream keep the last one."""
        self._fingerprints.update([chunk.fingerprint for chunk in chunks])
        self._head["system_fingerprint"] = next(iter(self._fingerprints)) if len(self._fingerprints) == 1 else None

    def _whole(self, chunks: list[Chunk]) -> Json:
        self._sign(chunks)
        choices = encode_each(map(self.choice, chunks))
        return self._head | {"choices": choices, "usage": self._total_usage()} | self.prompt_fields() | self._sglext()

    def _total_usage(self) -> Json:
        return _usage(self.stream.prompt_tokens, self.stream.cached_tokens, self.stream.completion_tokens)

    def _own_usage(self, chunk: Chunk) -> Json:
        choice = self.stream.choices[chunk.choice]
        return _usage(len(choice.prompt.tokens), choice.cached_tokens, choice.drawn_before(chunk.end))


def prompt_logprobs(scores: Sequence[TokenResult], alternatives: int | None, label: Label) -> list[Json | None] | None:
    if alternatives is None:
        return None
    return [
        None
        if result.logprob is None
        else {
            str(token): {"logprob": floored(logprob), "rank": rank, "decoded_token": label(token)}
            for token, logprob, rank in ranked(result, alternatives)
        }
        for result in scores
    ]


def _usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
