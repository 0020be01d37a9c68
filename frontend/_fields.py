"""Reads a body's fields into a dialect's struct. No field that would change the answer is dropped silently."""

import difflib
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from samebit._errors import InvalidRequest

_Body = TypeVar("_Body", bound=msgspec.Struct)
_log = logging.getLogger(__name__)

# Fields that peers, routers and clients send, and that have no bearing on tokens or logprobs.
_HARMLESS = frozenset(
    {"user", "rid", "request_id", "metadata", "log_metrics", "no_logs", "spaces_between_special_tokens"}
    | {"separate_reasoning", "stream_reasoning", "output_kind"}
)
_MOST_UNKNOWN = 256  # per body, and in the log; clients choose these names
_logged: set[str] = set()


def parse_fields(body: dict[str, Any], into: type[_Body], refused: Mapping[str, Sequence[object]]) -> _Body:
    """`refused` has the fields that we know and can't honour, each with the values that ask for nothing."""
    known = into.__struct_fields__
    others = [name for name in body if name not in known and name not in _HARMLESS]
    if len(others) > _MOST_UNKNOWN:
        raise InvalidRequest(f"the body has more than {_MOST_UNKNOWN} unknown fields")
    for name in others:
        if name not in refused:
            _note_unknown(name[:64], known)
        elif body[name] not in refused[name]:
            raise InvalidRequest(f"{name} is not supported on this route", name)
    try:
        return msgspec.convert(body, into, strict=False)  # lax, since clients write 2.0 for 2 and "7" for an id
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        raise InvalidRequest(str(error), field[1] if field else None) from None


def _note_unknown(name: str, known: Sequence[str]) -> None:
    if name in _logged:
        return
    if meant := difflib.get_close_matches(name.lower().replace("-", "_"), known, n=1, cutoff=0.85):
        raise InvalidRequest(f"unknown field {name!r}; did you mean {meant[0]!r}?", name)
    if len(_logged) < _MOST_UNKNOWN:
        _logged.add(name)
        _log.warning("ignoring the unknown request field %a", name)
