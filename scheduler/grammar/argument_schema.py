"""A tool's schema taken apart, for a model that writes a call's arguments one by one and not as a JSON object."""

import json

from samebit.text.markup.values import Schema, ValueType

_OF_WHOLE_OBJECTS = {"minProperties", "maxProperties", "patternProperties", "allOf", "$ref", "enum", "const"}


class ArgumentSchema:
    """The schema of each argument. Raises ValueError for one that also has rules over all of them."""

    def __init__(self, root: Schema) -> None:
        whole, *more = ValueType(root, root).alternatives
        for keyword in ["anyOf or oneOf"] if more else sorted(_OF_WHOLE_OBJECTS.intersection(whole)):
            raise ValueError(f"this model writes its arguments one by one, so {keyword} cannot apply to all of them")
        self.root = root
        self.required: list[str] = whole.get("required", [])
        self.others: Schema | bool = whole.get("additionalProperties", True)
        named: dict[str, Schema | bool] = whole.get("properties", {})
        self.properties = named | {key: self.others for key in self.required if key not in named}

    def json_rule(self, schema: Schema) -> str:
        """Lark for a part of it, as JSON. The whole schema goes with a part that refers to it."""
        own = schema | {"x-guidance": self.root["x-guidance"]}
        if '"$ref"' in json.dumps(schema):
            own["$defs"] = {"whole": {key: value for key, value in self.root.items() if key != "$id"}}
        return "%json " + json.dumps(own).replace('"$ref": "#', '"$ref": "#/$defs/whole')
