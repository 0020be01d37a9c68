"""Reads a body's fields into a dialect's struct. No field that would change the answer is dropped silently."""

import difflib
import functools
import logging
import re
import typing
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.base.validation import explained
from samebit.frontend.transport.known_fields import HARMLESS, NEUTRAL

_Body = TypeVar("_Body", bound=msgspec.Struct)
_log = logging.getLogger(__name__)

_MOST_UNKNOWN = 256  # per body, and in the log; clients choose these names
_logged: set[str] = set()


class _Field(NamedTuple):
    nested: type[msgspec.Struct] | None
    takes_null: bool


def parse_fields(body: dict[str, Any], into: type[_Body], defaults: Mapping[str, object] = {}) -> _Body:
    """Null is unset, except in a field whose type has None. `defaults` go to the unset fields of those names."""
    unknown: set[tuple[str, type[msgspec.Struct]]] = set()

    def screened(written: Any, struct: type[msgspec.Struct] | None) -> Any:
        if struct and isinstance(written, list):
            return [screened(item, struct) if isinstance(item, dict) else item for item in written]
        if not (struct and isinstance(written, dict)):
            return written
        fields = _fields_of(struct)
        kept = {name: value for name, value in defaults.items() if name in fields}
        for name, value in written.items():
            if name in fields:
                if value is not None or fields[name].takes_null:
                    kept[name] = screened(value, fields[name].nested)
            elif value is None or name in HARMLESS:
                continue
            elif name not in NEUTRAL:
                unknown.add((name[:64], struct))
            elif value not in NEUTRAL[name]:
                raise InvalidRequest(_refusal(name, struct), name)
        return kept

    kept = screened(body, into)
    if len(unknown) > _MOST_UNKNOWN:
        raise InvalidRequest(f"the body has more than {_MOST_UNKNOWN} unknown fields")
    for name, struct in sorted(unknown, key=lambda entry: entry[0]):
        _note_unknown(name, struct)
    try:
        return msgspec.convert(kept, into, strict=False)  # lax, since clients write 2.0 for 2 and "7" for an id
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"required field `(\w+)", str(error))
        raise InvalidRequest(explained(error, into), field[1] if field else None) from None


@functools.cache
def _fields_of(struct: type[msgspec.Struct]) -> dict[str, _Field]:
    fields = {}
    for field in msgspec.structs.fields(struct):
        structs = (part for part in _parts(field.type) if hasattr(part, "__struct_fields__"))
        fields[field.name] = _Field(next(structs, None), NoneType in typing.get_args(field.type))
    return fields


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _refusal(name: str, struct: type[msgspec.Struct]) -> str:
    for outer, field in _fields_of(struct).items():
        if field.nested and name in _fields_of(field.nested):
            return f"{name} belongs inside {outer} on this route"
    return f"{name} is not supported on this route"


def _note_unknown(name: str, struct: type[msgspec.Struct]) -> None:
    if meant := _meant(name, struct):
        raise InvalidRequest(f"unknown field {name!r}; did you mean {meant[0]!r}?", name)
    if name not in _logged and len(_logged) < _MOST_UNKNOWN:
        _logged.add(name)
        _log.warning("ignoring the unknown request field %a", name)


@functools.lru_cache(_MOST_UNKNOWN)
def _meant(name: str, struct: type[msgspec.Struct]) -> list[str]:
    return difflib.get_close_matches(name.lower().replace("-", "_"), struct.__struct_fields__, n=1, cutoff=0.85)
