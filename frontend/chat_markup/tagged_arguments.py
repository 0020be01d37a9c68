"""Reads arguments that stand between tags, as Qwen3-Coder and GLM write them, into a JSON object."""

import json

from samebit.frontend.chat_markup.reader import SPACE, Reader, Reading
from samebit.text.markup.call_format import ArgumentTags
from samebit.text.markup.values import Schema, ValueType, schema_of


class TaggedArguments:
    """One call's arguments. Only `closing`, the tag after them, shows that none is missing."""

    def __init__(self, reader: Reader, tags: ArgumentTags, closing: str) -> None:
        self._reader = reader
        self._tags = tags
        self._closing = closing
        self._texts: list[tuple[str, str]] = []

    def read(self, position: int) -> Reading[int | None]:
        """Where the last one ends, or None if they are malformed or cut off."""
        reader, tags = self._reader, self._tags
        while (key := (yield from reader.after([tags.key], position))) is not None:
            if (key_end := (yield from reader.find(tags.end_key, key))) is None or "\n" in reader.text[key:key_end]:
                return None
            value = yield from reader.after([tags.end_key, tags.value], key_end)
            if value is None or (value_end := (yield from self._end_of_value(value))) is None:
                return None
            text = reader.text[value:value_end].removeprefix(tags.padding).removesuffix(tags.padding)
            self._texts.append((reader.text[key:key_end], text))
            position = value_end + len(tags.end_value)
        return position if (yield from self._closes(position)) else None

    def to_json(self, parameters: Schema) -> str:
        members = []
        for key, text in self._texts:
            value_type = ValueType(schema_of(key, parameters), parameters, self._tags.python_literals)
            members.append(f"{json.dumps(key, ensure_ascii=False)}: {value_type.to_json(text)}")
        return "{" + ", ".join(members) + "}"

    def _end_of_value(self, position: int) -> Reading[int | None]:
        """Nothing is escaped in a value, so it may hold its own closing tag. The true one has a tag after it."""
        reader, tags = self._reader, self._tags
        while (end := (yield from reader.find(tags.end_value, position))) is not None:
            position = end + len(tags.end_value)
            if (yield from reader.after([tags.key], position)) is not None or (yield from self._closes(position)):
                return end
        return None

    def _closes(self, position: int) -> Reading[bool]:
        position = yield from self._reader.after_any(SPACE, position)
        if (yield from self._reader.reaches(position)):
            return (yield from self._reader.has(self._closing, position))
        return self._reader.stop.lstrip().startswith(self._closing)
