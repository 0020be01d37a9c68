"""JSON and server-sent events, for every dialect."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from samebit.base.errors import RequestError
from samebit.base.faults import log_fault
from samebit.frontend.transport.connection import send
from samebit.frontend.transport.request_log import Record
from samebit.protocol.messages import Chunk
from samebit.tokenizer_manager.stream import OutputStream

Json = dict[str, Any]
LOGPROB_FLOOR = -9999.0
"""JSON has no minus infinity, so lower logprobs are written as this."""

CLIENT_TIMEOUT = web.AppKey("client_timeout", float)

_Result = TypeVar("_Result")
_ERROR_TYPES = {401: "AuthenticationError", 403: "PermissionDeniedError", 404: "NotFoundError", 429: "RateLimitError"}
_ERROR_TYPES |= {500: "InternalServerError", 503: "ServiceUnavailableError"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LARGE_ENTRIES = 1 << 13  # so many tokens and alternatives take some milliseconds to render
_large_work = ThreadPoolExecutor()  # not the loop's own, in which small work would then have to wait
_encoder = msgspec.json.Encoder()
encode = _encoder.encode


def floored(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


async def off_loop_if(large: bool, work: Callable[[], _Result]) -> _Result:
    """In a thread, large work takes turns with the other requests. Small work is done before one would wake."""
    return await _off_loop(work) if large else work()


def _off_loop(work: Callable[[], _Result]) -> asyncio.Future[_Result]:
    return asyncio.wrap_future(_large_work.submit(work))


def _is_large(stream: OutputStream, chunks: list[Chunk]) -> bool:
    entries = 0
    for chunk in chunks:
        choice = stream.choices[chunk.choice]
        # A choice's first chunk may carry its prompt, and its last one all its routed experts or sampling masks.
        if choice.begins_with(chunk) or (chunk.finish_reason and (choice.routes or choice.params.return_sampling_mask)):
            return stream.entries > _LARGE_ENTRIES
        entries += choice.entries_in(chunk)
    return entries > _LARGE_ENTRIES


def encode_each(values: Iterable[object]) -> list[msgspec.Raw]:
    """One by one, so that a large response is never all Python objects at once."""
    return [msgspec.Raw(encode(value)) for value in values]


def frames(events: Iterable[object]) -> bytearray:
    batch = bytearray()
    for event in events:
        batch += b"data: "
        _encoder.encode_into(event, batch, -1)
        batch += b"\n\n"
    return batch


async def framed(
    stream: OutputStream,
    record: Record,
    events_of: Callable[[list[Chunk]], Iterable[object]],
    closing: Iterable[object] = (),
    thinned: bool = False,
) -> AsyncIterator[bytes | bytearray]:
    """A stream's body: the events of its chunks, and then the `closing` ones or an error.

    The events come from generators, so their work is done where the frames are made.
    """
    try:
        async for chunks in stream.updates(thinned):
            events = events_of(chunks)
            batch = await _off_loop(functools.partial(frames, events)) if _is_large(stream, chunks) else frames(events)
            del chunks  # they are larger than their bytes, and the client may take its time
            yield batch
        last = await off_loop_if(stream.choices[0].routes is not None, lambda: frames(closing))
    except BaseException as error:
        body = _error_body(error)
        record.status = body["error"]["code"]
        last = frames([body])  # the status has been sent
    yield last + b"data: [DONE]\n\n"


async def rendered(stream: OutputStream, render: Callable[[list[Chunk]], object]) -> bytes:
    """The whole response. Its chunks are gone before the client starts to read."""
    chunks = await stream.whole()
    return await off_loop_if(_is_large(stream, chunks), lambda: encode(render(chunks)))


class GrowingList:
    """A list that is sent again and again as it grows. Each item is encoded only once."""

    def __init__(self) -> None:
        self._list = msgspec.Raw(b"[]")

    def extend(self, items: Sequence[Any]) -> msgspec.Raw:
        """The list so far, which a later call does not change."""
        if items:
            old, new = memoryview(self._list)[:-1], encode(items)
            self._list = msgspec.Raw(b",".join([old, new[1:]]) if len(old) > 1 else new)
        return self._list


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def error_response(error: BaseException) -> web.Response:
    body = _error_body(error)
    status = body["error"]["code"]
    return web.Response(
        body=encode(body), status=status, headers=_ERROR_HEADERS.get(status), content_type="application/json"
    )


async def send_json(http: web.Request, *parts: bytes) -> web.StreamResponse:
    """For a body of any size."""

    async def whole() -> AsyncIterator[bytes]:
        for part in parts:
            yield part

    response = web.StreamResponse(
        headers={"Content-Type": "application/json", "Content-Length": str(sum(map(len, parts)))}
    )
    await send(http, response, whole(), http.app[CLIENT_TIMEOUT])
    return response


async def send_events(http: web.Request, batches: AsyncIterator[bytes | bytearray]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await send(http, response, batches, http.app[CLIENT_TIMEOUT])
    return response


def _error_body(error: BaseException) -> Json:
    """OpenAI's error shape. `code` is the HTTP status. What is no error, such as a cancellation, is raised again."""
    if isinstance(error, RequestError):
        status, message, param = error.status, str(error), error.param
    elif isinstance(error, web.HTTPError):
        status, message, param = error.status, error.text or error.reason, None
    else:
        status, message, param = 500, log_fault(error), None
    kind = _ERROR_TYPES.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}
