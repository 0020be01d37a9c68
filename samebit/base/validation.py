"""msgspec's validation errors, with what a caller needs to act on them."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect


def explained(error: msgspec.ValidationError, into: Any) -> str:
    """The error's message. For a wrong value of an enum, it also lists the right ones."""
    message = str(error)
    if not (wrong := re.fullmatch(r"(Invalid enum value .*?) - at `\$([^`]*)`", message, re.DOTALL)):
        return message
    values = ", ".join(map(str, _values(inspect.type_info(into), re.findall(r"\.(\w+)", wrong[2]))))
    return f"{wrong[1][:100]} - at `${wrong[2]}`; it must be one of {values}"


def _values(kind: inspect.Type, path: list[str]) -> Iterator[object]:
    match kind, path:
        case inspect.LiteralType(values=values), []:
            yield from values
        case inspect.EnumType(cls=members), []:
            yield from members
        case inspect.UnionType(types=options), _:
            yield from dict.fromkeys(value for option in options for value in _values(option, path))
        case inspect.CollectionType(item_type=inner) | inspect.Metadata(type=inner), _:
            yield from _values(inner, path)
        case inspect.StructType(fields=fields), [name, *rest]:
            for field in fields:
                yield from _values(field.type, rest) if field.encode_name == name else ()
