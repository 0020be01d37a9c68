"""A body's bytes as a JSON object, whatever the content type says. Its shape is checked before any object is made."""

import json
from typing import Any

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.config.json_shape import check_shape
from samebit.config.limits import Limits


def decode_body(data: bytes | bytearray, limits: Limits) -> dict[str, Any]:
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        check_shape(data, limits, "the body's JSON")
        body = _decode(data)
    except InvalidRequest:
        raise
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    return body


def _decode(data: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        body = json.loads(data)  # slower, but it reads the -Infinity that Python writes for a bias
    json.dumps(body, ensure_ascii=False).encode()  # raises for half a surrogate pair, which is no text
    return body
