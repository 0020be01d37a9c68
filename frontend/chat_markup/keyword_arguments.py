"""Reads arguments in Python's call syntax, as OLMo 3 writes them, into a JSON object."""

import ast
import json
import re

import msgspec

from samebit.frontend.chat_markup.reader import SPACE, Reader, Reading
from samebit.text.markup.call_format import KEYWORD

_MARK = re.compile(r"""[][(){}"'\\,=]""")


class KeywordArguments:
    """One call's `(key=value, ...)`. A value is JSON, or else a literal of Python's."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._members: list[str] = []

    def read(self, position: int) -> Reading[int | None]:
        """Where their parentheses close, or None if they are malformed or cut off."""
        reader = self._reader
        if not (yield from reader.has("(", position)):
            return None
        position += 1
        while (end := (yield from reader.after([")"], position))) is None:
            equals = yield from self._next_outermost("=,)", position)
            if equals is None or reader.text[equals] != "=":
                return None
            if (value_end := (yield from self._next_outermost(",)", equals + 1))) is None:
                return None
            key, value = reader.text[position:equals].strip(SPACE), _as_json(reader.text[equals + 1 : value_end])
            if value is None or not re.fullmatch(KEYWORD, key):
                return None
            self._members.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
            position = value_end + (reader.text[value_end] == ",")
        return end

    def to_json(self) -> str:
        return "{" + ", ".join(self._members) + "}"

    def _next_outermost(self, marks: str, position: int) -> Reading[int | None]:
        """Where the first of the marks stands that is in no string and no brackets."""
        reader, depth, quote = self._reader, 0, ""
        while (yield from reader.reaches(position)):
            if not (found := _MARK.search(reader.text, position)):
                position = len(reader.text)
                continue
            mark, position = found[0], found.end()
            if quote:
                position += mark == "\\"
                quote = "" if mark == quote else quote
            elif depth == 0 and mark in marks:
                return found.start()
            elif mark in "\"'":
                quote = mark
            else:
                depth += (mark in "([{") - (mark in ")]}")
        return None


def _as_json(text: str) -> str | None:
    text = text.strip(SPACE)
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        try:
            return json.dumps(ast.literal_eval(text), allow_nan=False)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):  # all that it is documented to raise
            return None
    return text
