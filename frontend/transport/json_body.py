"""A body's bytes as a JSON object, whatever the content type says. Its shape is checked before any object is made."""

import json
from typing import Any

import msgspec
import numpy as np

from samebit.base.errors import InvalidRequest
from samebit.config.limits import Limits

_PIECE_BYTES = 1 << 17  # between two pieces, other threads get their turn
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1


def decode_body(data: bytes | bytearray, limits: Limits) -> dict[str, Any]:
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        _check_shape(data, limits)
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


def _check_shape(data: bytes | bytearray, limits: Limits) -> None:
    if len(data) <= min(_PIECE_BYTES, limits.max_json_items) and sum(map(data.count, b"[{")) <= limits.max_json_depth:
        return
    quotes, containers, depth, escape = 0, 0, 0, b""
    for start in range(0, len(data), _PIECE_BYTES):
        piece = (escape + data[start : start + _PIECE_BYTES]).replace(rb"\\", b"").replace(rb"\"", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        if not len(marks := np.frombuffer(piece.translate(None, _ALL_BUT_MARKS), np.uint8)):
            continue
        quoted = quotes + np.cumsum(marks == ord('"'))
        nesting = np.where(quoted % 2, 0, _NESTING[marks])
        depths = depth + np.cumsum(nesting)
        quotes, containers, depth = quoted[-1], containers + int(np.sum(nesting == 1)), depths[-1]
        if depths.max() > limits.max_json_depth:
            raise InvalidRequest(limits.refusal("max_json_depth", "the body's JSON is nested too deeply"))
        if containers + quotes // 2 > limits.max_json_items:
            raise InvalidRequest(limits.refusal("max_json_items", "the body has too many lists, objects and strings"))
