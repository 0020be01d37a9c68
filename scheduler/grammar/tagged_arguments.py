"""The Lark grammar of a call's arguments where they stand between tags, from the schema of their JSON object.

As in JSON, the properties come in the schema's order. A string has no quotes there, so it becomes a regex. Each
terminal includes the tag after it, because llguidance's lexer is greedy and never backs up.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from samebit.protocol.grammar import lark_text
from samebit.scheduler.grammar.argument_schema import ArgumentSchema
from samebit.text.markup import values
from samebit.text.markup.call_format import ArgumentTags
from samebit.text.markup.values import Schema, ValueType

_ANYTHING = "/(?s:.*)/"
# For complements: llguidance sees at once that this one's is empty. For _ANYTHING's it would count up to a maxLength.
_ANY_BYTES = r"(~/[^\s\S]/)"
_PATTERNS = {"integer": values.INTEGER, "number": values.NUMBER}
_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def tagged_arguments(schema: Schema, tags: ArgumentTags) -> str:
    """The schema is one that llguidance takes for JSON. Raises ValueError."""
    return _Rules(schema, tags).text()


class _Rules:
    def __init__(self, root: Schema, tags: ArgumentTags) -> None:
        self._schema = ArgumentSchema(root)
        self._tags = tags
        self._terminals: dict[str, str] = {}  # their names, by definition
        self._rules: list[str] = []

    def text(self) -> str:
        tags, properties, required = self._tags, self._schema.properties, self._schema.required
        start = []
        for key, schema in properties.items():
            if tags.end_key in key or "\n" in key:
                raise ValueError(f"the name {key[:64]!r} cannot stand between this model's tags")
            if value := self._value(schema):
                start.append(f"({lark_text(tags.key + key + tags.after_key)} {value})" + "?" * (key not in required))
            elif key in required:
                raise ValueError(f"no value of {key[:64]!r} can stand between this model's tags")
        if value := self._value(self._schema.others):
            name = r"/[^<>\n]+/" + (f" & ~({' | '.join(map(lark_text, properties))})" if properties else "")
            start.append(f"({self._terminal(f'{lark_text(tags.key)} ({name}) {lark_text(tags.after_key)}')} {value})*")
        terminals = (f"{name}: {definition}" for definition, name in self._terminals.items())
        return "\n".join([f"start: {' '.join(start) or lark_text('')}", *self._rules, *terminals])

    def _value(self, schema: object) -> str | None:
        """The name of a rule for a value and the tag after it. None if no value fits."""
        value_type = ValueType(schema, self._schema.root, self._tags.python_literals)
        if not value_type.is_whole:
            raise ValueError("a property has too many alternatives")
        if {} in value_type.alternatives:
            forms = [self._text(_ANYTHING)]
        else:
            typed = (one | {"type": name} for one in value_type.alternatives for name in values.types(one))
            forms = [form for one in typed if (form := self._form(one, value_type))]
        if not forms:
            return None
        self._rules.append(f"value{len(self._rules)}: {' | '.join(forms)}")
        return f"value{len(self._rules) - 1}"

    def _form(self, schema: Schema, value_type: ValueType) -> str | None:
        """For a schema of one type."""
        name = schema["type"]
        if name == "string" and not values.needs_quotes(schema):
            return self._string(schema, value_type)
        if name in _WORDS and not values.needs_quotes(schema):
            words = [
                json.dumps(word) for word in _WORDS[name] if any(word is one for one in values.listed(schema) or [word])
            ]
            words += [python for python, word in value_type.literals.items() if word in words]
            return self._text(" | ".join(map(lark_text, words)))
        if name in _PATTERNS and len(schema) == 1:
            return self._text(_regex(_PATTERNS[name]))
        return f"{self._schema.json_rule(schema)} {lark_text(self._tags.after_value)}"

    def _string(self, schema: Schema, value_type: ValueType) -> str | None:
        if (listed := values.listed(schema)) is not None:
            texts = [text for text in listed if isinstance(text, str) and self._tags.end_value not in text]
            if not texts:
                return None
            all_of = [f"({' | '.join(map(lark_text, texts))})"]
        else:  # and none that would be read as another type
            all_of = [_ANYTHING]
            all_of += [f"~{_regex(value_type.scalars)}"] if value_type.scalars else []
            all_of += [f"~({_regex(value_type.openings)} {_ANY_BYTES})"] if value_type.openings else []
        if "minLength" in schema or "maxLength" in schema:
            all_of.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if "pattern" in schema:
            all_of.append(_regex(_anchored(schema["pattern"])))
        return self._text(" & ".join(all_of))

    def _text(self, definition: str) -> str:
        with_tag = f"{_ANY_BYTES} {lark_text(self._tags.end_value)} {_ANY_BYTES}"
        return self._terminal(f"(({definition}) & ~({with_tag})) {lark_text(self._tags.after_value)}")

    def _terminal(self, definition: str) -> str:
        return self._terminals.setdefault(definition, f"TEXT{len(self._terminals)}")


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='dw')}/"


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal matches all of it."""
    before = "" if re.search(r"(?<![\\\[])\^", pattern) else "(?s:.*)"
    after = "" if re.search(r"(?<!\\)\$", pattern) else "(?s:.*)"
    return f"{before}(?:{pattern}){after}"
