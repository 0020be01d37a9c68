"""A body's bytes as a JSON object, whatever the content type says."""

import json
from typing import Any

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.config.limits import Limits


def decode_body(data: bytes | bytearray, limits: Limits) -> dict[str, Any]:
    try:
        body = _decode(data)
    except RecursionError:
        raise _too_deep(limits) from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    if data.count(b"[") + data.count(b"{") > limits.max_json_depth and _depth(body) > limits.max_json_depth:
        raise _too_deep(limits)
    return body


def _decode(data: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        # Slower, but it reads what people also send: a BOM, UTF-16, and the -Infinity that Python writes for a bias.
        body = json.loads(data)
    json.dumps(body, ensure_ascii=False).encode()  # raises for half a surrogate pair, which is no text
    return body


def _depth(body: object) -> int:
    level: list[Any] = [body]
    depth = 0
    while level:
        members = (part.values() if type(part) is dict else part for part in level)
        nesting = (items for items in members if not {list, dict}.isdisjoint(map(type, items)))  # most lists are ids
        level, depth = [item for items in nesting for item in items if type(item) in (list, dict)], depth + 1
    return depth


def _too_deep(limits: Limits) -> InvalidRequest:
    return InvalidRequest(limits.refusal("max_json_depth", "the body's JSON is nested too deeply"))
