"""The types of values that stand between tags. There a string has no quotes, so only a schema tells 7 from "7"."""

import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

import msgspec

Schema = dict[str, Any]
_MOST_ENTRIES = 20_000  # in all alternatives, since references can multiply a small schema without bound
_DEEPEST = 16  # references may go in a circle

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"}
_NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions"}
_COMBINING = ("$ref", "anyOf", "oneOf", "allOf")
_NEED_QUOTES = {"format", *_COMBINING}  # only a JSON string can be held to these

_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_BLANKS = r"[ \t\r\n]*"
INTEGER = r"-?(0|[1-9][0-9]*)"
NUMBER = INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_SCALARS = {"integer": INTEGER, "number": NUMBER, "boolean": "true|false", "null": "null"}
_OPENINGS = {"array": r"\[", "object": r"\{", "string": '"'}
_NAMES = (*_SCALARS, *_OPENINGS)


class ValueType:
    """What a schema allows of one value. The schema is a client's, and may be any JSON."""

    def __init__(self, schema: object, root: Schema, python_literals: bool = False) -> None:
        self.alternatives, self.is_whole = _first_alternatives(schema, root)
        self._named = {text for one in self.alternatives for text in listed(one) or () if isinstance(text, str)}
        typed = [(name, needs_quotes(one)) for one in self.alternatives for name in types(one)]
        as_json = {name for name, quoted in typed if name != "string" or quoted}
        if all(name != "string" for name, _ in typed):
            as_json = {*_NAMES} - {"string"}  # a value of the wrong type is still no string
        scalars = [pattern for name, pattern in _SCALARS.items() if name in as_json]
        openings = [pattern for name, pattern in _OPENINGS.items() if name in as_json]
        self.literals = {
            python: word
            for python, word in _PYTHON_LITERALS.items()
            if python_literals and re.fullmatch("|".join(scalars), word)
        }
        # A text that is all one of these scalars, or begins with one of these openings, is JSON if it is valid.
        self.scalars = f"{_BLANKS}({'|'.join([*scalars, *self.literals])}){_BLANKS}" if scalars else None
        self.openings = f"{_BLANKS}({'|'.join(openings)})" if openings else None

    def to_json(self, text: str) -> str:
        is_scalar = self.scalars and re.fullmatch(self.scalars, text)
        opens = self.openings and re.match(self.openings, text)
        if (is_scalar or opens) and text not in self._named:
            value = self.literals.get(text.strip(), text.strip())
            try:
                msgspec.json.decode(value, type=msgspec.Raw)
            except (msgspec.DecodeError, RecursionError):
                pass
            else:
                return value
        return json.dumps(text, ensure_ascii=False)


def schema_of(key: str, parameters: Schema) -> Schema:
    """What all the parts of a tool's schema say of one argument, as a union."""
    parts, seen = [parameters], {id(parameters)}
    for part in parts:
        for member in (member for keyword in _COMBINING for member in _members(part, keyword, parameters)):
            if isinstance(member, dict) and id(member) not in seen:
                seen.add(id(member))
                parts.append(member)
    known = [own[key] for part in parts if isinstance(own := part.get("properties"), dict) and key in own]
    return {"anyOf": known or [parameters.get("additionalProperties") or {}]}


def _first_alternatives(schema: object, root: Schema) -> tuple[list[Schema], bool]:
    """And whether they are all."""
    found, entries = list[Schema](), 0
    for one in _alternatives(schema, root):
        if entries > _MOST_ENTRIES:
            return found, False
        found.append(one)
        entries += _DEEPEST + sum(len(value) if isinstance(value, list) else 1 for value in one.values())
    return found, True


def _alternatives(schema: object, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """The schemas of which a value fits one, with references followed and unions taken apart."""
    if not isinstance(schema, dict):
        yield {"enum": []} if schema is False else {}
        return
    own = {key: value for key, value in schema.items() if key not in _NOTES}
    for key in _COMBINING if depth < _DEEPEST else ():
        if members := _members(own, key, root):
            del own[key]
            if key == "allOf":
                members, own = members[:1], own | ({key: members[1:]} if members[1:] else {})
            for member in members:
                for inner in _alternatives(member, root, depth + 1):
                    yield from (_both(outer, inner) for outer in _alternatives(own, root, depth + 1))
            return
    yield own


def listed(schema: Schema) -> list[Any] | None:
    """The values of an `enum` or a `const`."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(schema: Schema) -> list[str]:
    """JSON Schema's names for the types of the values that fit."""
    named = schema.get("type")
    allowed = [name for name in _NAMES if name in (named if isinstance(named, list) else [named])] or [*_TYPES]
    if (values := listed(schema)) is None:
        return allowed
    present = {*map(type_of, values)}
    return [name for name in allowed if ("number" if name == "integer" else name) in present]


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def needs_quotes(schema: Schema) -> bool:
    return not _NEED_QUOTES.isdisjoint(schema)


def _members(schema: Schema, keyword: str, root: Schema) -> list[object]:
    members = _referred(schema.get(keyword), root) if keyword == "$ref" else schema.get(keyword)
    return members if isinstance(members, list) else []


def _referred(reference: object, root: Schema) -> list[object]:
    """What it points to, if that is in the schema itself."""
    if not (isinstance(reference, str) and re.match("#(/|$)", reference)):
        return []
    target: Any = root
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        try:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return []
    return [target]


def _both(outer: Schema, inner: Schema) -> Schema:
    clash = any(not (isinstance(inner[key], str) and inner[key] == outer[key]) for key in outer.keys() & inner.keys())
    return outer | inner | ({"allOf": [outer, inner]} if clash else {})
