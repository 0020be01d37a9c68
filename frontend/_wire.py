"""JSON and server-sent events, for every dialect."""

import asyncio
import codecs
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec
from aiohttp import web

from samebit._errors import InvalidRequest, RequestError

Json = dict[str, Any]
LOGPROB_FLOOR = -9999.0
"""JSON has no minus infinity, so lower logprobs are written as this."""

_ERROR_TYPES = {404: "NotFoundError", 500: "InternalServerError", 503: "ServiceUnavailableError"}
_BYTES_PER_TURN = 1 << 16
_encode = msgspec.json.Encoder().encode
_log = logging.getLogger(__name__)


def floored(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


async def read_json(request: web.Request) -> Json:
    """The body as a JSON object, whatever the content type says."""
    try:
        body = msgspec.json.decode((await request.read()).removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, web.RequestPayloadError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    return body


async def encode_each(values: Iterable[object]) -> list[msgspec.Raw]:
    """Encodes the parts of a response one by one, and lets other requests run in between if they are large."""
    parts, since_pause = [], 0
    for value in values:
        parts.append(msgspec.Raw(_encode(value)))
        since_pause += len(parts[-1])
        if since_pause > _BYTES_PER_TURN:
            since_pause = 0
            await asyncio.sleep(0)
    return parts


class GrowingList:
    """A list that is sent again and again as it grows. Each item is encoded only once."""

    def __init__(self) -> None:
        self._items = bytearray()

    def extend(self, items: list[Any]) -> msgspec.Raw:
        """A copy of the list so far."""
        if items:
            self._items += (b"," if self._items else b"") + _encode(items)[1:-1]
        return msgspec.Raw(b"".join([b"[", self._items, b"]"]))


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=_encode(body), status=status, content_type="application/json")


def error_body(error: Exception) -> Json:
    """OpenAI's error shape. `code` is the HTTP status."""
    if isinstance(error, RequestError):
        status, message, param = error.status, str(error), error.param
    elif isinstance(error, web.HTTPError):
        status, message, param = error.status, error.text or error.reason, None
    else:
        _log.error("a request failed", exc_info=error)
        status, message, param = 500, "internal error; the server's log has the cause", None
    kind = _ERROR_TYPES.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


async def event_stream(request: web.Request, batches: AsyncIterator[list[Any]]) -> web.StreamResponse:
    """Sends each batch of events in one write. An error becomes a last event, since the status has been sent."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        await response.prepare(request)
        try:
            async for events in batches:
                await response.write(b"".join(map(_frame, events)))
        except ConnectionError:
            raise
        except Exception as error:
            await response.write(_frame(error_body(error)))
        await response.write_eof(b"data: [DONE]\n\n")
    except ConnectionError:
        pass  # the client left
    return response


def _frame(event: object) -> bytes:
    return b"data: " + _encode(event) + b"\n\n"
