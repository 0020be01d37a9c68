"""Holds JSON text to the limits on its shape, before it is decoded into objects of many times its size."""

import numpy as np

from samebit.base.errors import InvalidRequest
from samebit.config.limits import Limits

_PIECE_BYTES = 1 << 17  # between two pieces, other threads get their turn
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1


def check_shape(data: bytes | bytearray, limits: Limits, subject: str, param: str | None = None) -> None:
    if len(data) <= min(_PIECE_BYTES, limits.max_json_items) and sum(map(data.count, b"[{")) <= limits.max_json_depth:
        return
    quotes, containers, depth, escape = 0, 0, 0, b""
    numbers = 0  # in the present list, at least
    for start in range(0, len(data), _PIECE_BYTES):
        piece = (escape + data[start : start + _PIECE_BYTES]).replace(rb"\\", b"").replace(rb"\"", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        if not len(marks := np.frombuffer(piece.translate(None, _ALL_BUT_MARKS), np.uint8)):
            numbers += 0 if quotes % 2 else piece.count(b",")
            if numbers > limits.max_text_length:
                raise InvalidRequest(
                    limits.refusal("max_text_length", f"{subject} has a list of over {numbers} ids"), param
                )
            continue
        quoted = quotes + np.cumsum(marks == ord('"'))
        nesting = np.where(quoted % 2, 0, _NESTING[marks])
        depths = depth + np.cumsum(nesting)
        quotes, containers, depth, numbers = quoted[-1], containers + int(np.sum(nesting == 1)), depths[-1], 0
        if depths.max() > limits.max_json_depth:
            raise InvalidRequest(limits.refusal("max_json_depth", f"{subject} is nested too deeply"), param)
        if containers + quotes // 2 > limits.max_json_items:
            fact = f"{subject} has too many lists, objects and strings"
            raise InvalidRequest(limits.refusal("max_json_items", fact), param)
