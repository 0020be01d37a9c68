"""The types of values that stand between tags. There a string has no quotes, so only a schema tells 7 from "7"."""

import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

import msgspec

Schema = dict[str, Any]
MOST_ALTERNATIVES = 1024
_DEEPEST = 16  # references may go in a circle

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"}
_NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions"}
_NEED_QUOTES = {"format", "allOf", "anyOf", "oneOf", "$ref"}  # only a JSON string can be held to these

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
BLANKS = r"[ \t\r\n]*"
INTEGER = r"-?(0|[1-9][0-9]*)"
NUMBER = INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_LOOKS = {"integer": INTEGER, "number": NUMBER, "boolean": "true|false", "null": "null"}
_LOOKS |= {"array": r"\[(?s:.*)", "object": r"\{(?s:.*)", "string": '"(?s:.*)'}


class ValueType:
    """What a schema allows of one value. The schema is a client's, and may be any JSON."""

    def __init__(self, schema: object, root: Schema, python_literals: bool = False) -> None:
        self.alternatives = [*itertools.islice(alternatives(schema, root), MOST_ALTERNATIVES)]
        self.literals = PYTHON_LITERALS if python_literals else {}
        self._named = {text for one in self.alternatives for text in listed(one) or () if isinstance(text, str)}
        quoted = {name for one in self.alternatives for name in types(one) if name != "string" or needs_quotes(one)}
        if not any("string" in types(one) for one in self.alternatives):
            quoted = {*_LOOKS} - {"string"}  # a value of the wrong type is still no string
        looks = [look for name, look in _LOOKS.items() if name in quoted]
        looks += [word for word, own in self.literals.items() if any(re.fullmatch(look, own) for look in looks)]
        self.json_pattern = f"{BLANKS}({'|'.join(looks)}){BLANKS}" if looks else None
        """Of the texts that are taken for JSON, if they are valid."""

    def to_json(self, text: str) -> str:
        if self.json_pattern and text not in self._named and re.fullmatch(self.json_pattern, text):
            value = self.literals.get(text.strip(), text.strip())
            try:
                msgspec.json.decode(value, type=msgspec.Raw)
            except (msgspec.DecodeError, RecursionError):
                pass
            else:
                return value
        return json.dumps(text, ensure_ascii=False)


def schema_of(key: str, parameters: Schema) -> Schema:
    """The schema of one argument."""
    objects = itertools.islice(alternatives(parameters, parameters), MOST_ALTERNATIVES)
    known, others = [], []
    for one in objects:
        if isinstance(properties := one.get("properties"), dict) and key in properties:
            known.append(properties[key])
        others.append(one.get("additionalProperties") or {})
    return {"anyOf": known or others}


def alternatives(schema: object, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """The schemas of which a value fits one, with references followed and unions taken apart."""
    if not isinstance(schema, dict):
        yield {"enum": []} if schema is False else {}
        return
    own = {key: value for key, value in schema.items() if key not in _NOTES}
    for key in ("$ref", "anyOf", "oneOf", "allOf") if depth < _DEEPEST else ():
        members = _referred(own.get(key), root) if key == "$ref" else own.get(key)
        if members and isinstance(members, list):
            del own[key]
            if key == "allOf":
                members, own = members[:1], own | ({key: members[1:]} if members[1:] else {})
            for member in members:
                for inner in alternatives(member, root, depth + 1):
                    yield from (_both(outer, inner) for outer in alternatives(own, root, depth + 1))
            return
    yield own


def listed(schema: Schema) -> list[Any] | None:
    """The values of an `enum` or a `const`."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(schema: Schema) -> list[str]:
    """JSON Schema's names for the types of the values that fit."""
    named = schema.get("type")
    allowed = [name for name in _LOOKS if name in (named if isinstance(named, list) else [named])] or [*_TYPES]
    if (values := listed(schema)) is None:
        return allowed
    present = {*map(type_of, values)}
    return [name for name in allowed if ("number" if name == "integer" else name) in present]


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def needs_quotes(schema: Schema) -> bool:
    return not _NEED_QUOTES.isdisjoint(schema)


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
    clash = any(key in inner and inner[key] != value for key, value in outer.items())
    return outer | inner | ({"allOf": [outer, inner]} if clash else {})
