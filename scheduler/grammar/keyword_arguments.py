"""The Lark grammar of a call's arguments as `(key=value, ...)` with JSON values, from the schema of their object."""

import re

from samebit.protocol.grammar import lark_text
from samebit.scheduler.grammar.argument_schema import ArgumentSchema
from samebit.text.markup.call_format import KEYWORD
from samebit.text.markup.values import Schema


def keyword_arguments(root: Schema) -> str:
    """The schema is one that llguidance takes for JSON. Raises ValueError.

    As in JSON, the properties come in the schema's order. `from0` is one argument or more, from the first property on.
    """
    schema = ArgumentSchema(root)
    allowed = {key: own for key, own in schema.properties.items() if own is not False}
    required = [key in schema.required for key in allowed]
    rules = [f'start: "(" from0{_unless(any(required))} ")"']
    for number, (key, own) in enumerate(allowed.items()):
        if not re.fullmatch(KEYWORD, key):
            raise ValueError(f"the name {key[:64]!r} cannot be a keyword argument")
        argument, later = f"{lark_text(key + '=')} {_value(own, schema)}", f"from{number + 1}"
        if number + 1 == len(allowed) and schema.others is False:
            rules.append(f"from{number}: {argument}")
            return "\n".join(rules)
        skipping = "" if required[number] else f" | {later}"
        rules.append(f'from{number}: {argument} (", " {later}){_unless(any(required[number + 1 :]))}{skipping}')
    if schema.others is False:
        return 'start: "()"'
    unnamed = f" & ~({' | '.join(map(lark_text, schema.properties))})" if schema.properties else ""
    rules += [f'from{len(allowed)}: other (", " other)*', f"other: KEY {_value(schema.others, schema)}"]
    return "\n".join([*rules, f'KEY: (/{KEYWORD}/{unnamed}) "="'])


def _unless(needed: bool) -> str:
    return "" if needed else "?"


def _value(own: Schema | bool, schema: ArgumentSchema) -> str:
    return schema.json_rule(own if isinstance(own, dict) else {})
