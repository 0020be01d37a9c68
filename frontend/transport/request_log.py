"""What became of one request: its line in the log, and its place among the errors."""

import logging
import re
import uuid
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from samebit.processes.log import FIELDS
from samebit.tokenizer_manager.metrics import CAUSES, Meter
from samebit.tokenizer_manager.stream import OutputStream

DISCONNECTED = 499  # nginx's status for it; it is never sent
_HEADER = "X-Request-Id"
_LONGEST_TEXT = 200  # of a client's, in the log
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Record:
    """What the log says of one request."""

    id: str
    status: int | None = None  # of how it ended, even where a 200 had been sent by then
    label: str | None = None
    stream: OutputStream | None = None


# aiohttp has such keys from 3.14 on, and then warns of a plain name.
_KEY: Any = web.RequestKey("record", Record) if hasattr(web, "RequestKey") else "samebit.record"


def record_of(http: web.BaseRequest) -> Record:
    if _KEY not in http:
        given = http.headers.get(_HEADER, "")  # a gateway's, which ties our line to its own
        http[_KEY] = Record(given if re.fullmatch(r"[!-~]{1,200}", given) else uuid.uuid4().hex)
    record: Record = http[_KEY]
    return record


async def send_id(http: web.Request, response: web.StreamResponse) -> None:
    response.headers[_HEADER] = record_of(http).id


def recording(meter: Meter, probes: Container[str], info: Container[str]) -> Middleware:
    """Probes are left out, and so are the paths of `info` unless they fail: both are polled."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        record, began, status = record_of(request), meter.clock(), DISCONNECTED
        try:
            status = (response := await handler(request)).status
            return response
        finally:
            status = record.status or status
            if not (request.path in probes or (request.path in info and status < 400)):
                _close(request, record, status, began, meter)
            record.stream = None  # a connection that is kept open keeps its last request

    return middleware


def _close(http: web.Request, record: Record, status: int, began: float, meter: Meter) -> None:
    fields: dict[str, Any] = {"id": record.id, "path": http.path[:_LONGEST_TEXT], "status": status}
    if status >= 400:
        fields["cause"] = CAUSES.get(status, "invalid")
        meter.failed(fields["cause"])
    fields["seconds"] = round(meter.clock() - began, 4)
    if (stream := record.stream) is not None:
        reasons = Counter(choice.finish_reason or "unfinished" for choice in stream.choices)
        fields |= {
            "first_token_seconds": stream.first_token_at and round(stream.first_token_at - began, 4),
            "response_id": record.label and record.label[:_LONGEST_TEXT],
            "prompt_tokens": stream.prompt_tokens,
            "cached_tokens": stream.cached_tokens,
            "completion_tokens": stream.completion_tokens,
            "choices": reasons,
            "weight_version": stream.choices[0].weight_version or None,
        }
    _log.info("request", extra={FIELDS: fields})
