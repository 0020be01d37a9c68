"""The frame that the OpenAI routes and the token route share: a head, choices and usage, whole or as events."""

import abc
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import msgspec
from aiohttp import web

from samebit.base.errors import InvalidRequest
from samebit.base.generation import TokenResult
from samebit.frontend.dialects.arrays import as_int32, as_npy
from samebit.frontend.dialects.logprobs import ranked
from samebit.frontend.dialects.provenance import provenance
from samebit.frontend.dialects.sampling_masks import id_lists, supports_of
from samebit.frontend.transport.request_log import Record, record_of
from samebit.frontend.transport.responses import (
    Json,
    encode_each,
    floored,
    framed,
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
        self._provenance = provenance(stream.choices[0])  # they are all of one request
        self._has_sent_prompt = False

    @abc.abstractmethod
    def choice(self, chunk: Chunk) -> Json: ...

    def streamed_choices(self, chunks: list[Chunk]) -> Iterator[tuple[Chunk, Json]]:
        for chunk in chunks:
            yield chunk, self.choice(chunk)

    def prompt_fields(self) -> Json:
        """They stand at the top of the whole response, and of a stream's first event."""
        return {}

    async def send(self, http: web.Request, streamed: bool, options: StreamOptions) -> web.StreamResponse:
        if streamed:
            return await send_events(http, self.events(options, record_of(http)))
        return await send_json(http, await rendered(self.stream, self._whole))

    def events(self, options: StreamOptions, record: Record) -> AsyncIterator[bytes | bytearray]:
        events_of = functools.partial(self._events_of, options.include_usage and options.continuous_usage_stats)
        return framed(self.stream, record, events_of, self._closing_events(options.include_usage))

    def end_choice(self, fields: Json, chunk: Chunk) -> Json:
        """Adds the fields that a choice has on each of these routes."""
        choice = self.stream.choices[chunk.choice]
        fields["finish_reason"] = chunk.finish_reason
        fields["stop_reason"] = chunk.stop_reason
        fields["seed"] = choice.seed
        fields["token_bounds"] = chunk.start, chunk.end
        fields["weight_version"] = chunk.weight_version
        fields["weight_versions"] = chunk.weight_versions
        fields |= self._provenance
        if choice.routes and chunk.finish_reason:
            fields["routed_experts"] = as_npy(choice.routes.array())
        if choice.params.return_sampling_mask:
            fields["sampling_mask"] = id_lists(supports_of(chunk.results))
        if choice.params.return_entropy:
            fields["entropy"] = [result.entropy for result in chunk.results]
            if choice.begins_with(chunk) and choice.scores:
                fields["prompt_entropy"] = [result.entropy for result in choice.prompt_results]
        return fields

    def _events_of(self, with_usage: bool, chunks: list[Chunk]) -> Iterator[Json]:
        self._sign(chunks)
        for chunk, choice in self.streamed_choices(chunks):
            event = self._head.copy()
            event["choices"] = [choice]
            event["usage"] = self._own_usage(chunk) if with_usage else None
            if not self._has_sent_prompt:
                self._has_sent_prompt = True
                event |= self.prompt_fields()
            yield event

    def _closing_events(self, with_usage: bool) -> Iterator[Json]:
        if self._sglext_routes:
            yield self._head | {"choices": []} | self._sglext()
        if with_usage:
            yield self._head | {"choices": [], "usage": self._total_usage()}

    def _sglext(self) -> Json:
        return {"sglext": {"routed_experts": as_int32(self._sglext_routes.array())}} if self._sglext_routes else {}

    def _sign(self, chunks: list[Chunk]) -> None:
        """An event's fingerprint holds for those before it too, since clients that join a stream keep the last one."""
        for chunk in chunks:
            if self._head.setdefault("system_fingerprint", chunk.fingerprint) != chunk.fingerprint:
                self._head["system_fingerprint"] = None

    def _whole(self, chunks: list[Chunk]) -> Json:
        self._sign(chunks)
        choices = encode_each(map(self.choice, chunks))
        return self._head | {"choices": choices, "usage": self._total_usage()} | self.prompt_fields() | self._sglext()

    def _total_usage(self) -> Json:
        return _usage(self.stream.prompt_tokens, self.stream.cached_tokens, self.stream.completion_tokens)

    def _own_usage(self, chunk: Chunk) -> Json:
        choice = self.stream.choices[chunk.choice]
        return _usage(len(choice.prompt.tokens), choice.cached_tokens, choice.drawn_before(chunk.end))


class _Scored(msgspec.Struct, gc=False):
    logprob: float | None
    rank: int
    decoded_token: str


def prompt_logprobs(
    scores: Sequence[TokenResult], alternatives: int | None, label: Label
) -> list[dict[int, _Scored] | None] | None:
    if alternatives is None:
        return None
    return [
        None
        if result.logprob is None
        else {token: _Scored(floored(value), rank, label(token)) for token, value, rank in ranked(result, alternatives)}
        for result in scores
    ]


def _usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
