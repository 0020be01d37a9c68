"""The description of a way to write tool calls. Calls are read, forced and written from it."""

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec


class Slot(enum.Enum):
    """A part of a tool call that varies."""

    NAME = enum.auto()
    ID = enum.auto()  # read and dropped, since a call gets an id of our own
    ARGUMENTS = enum.auto()  # a JSON object, unless the format has `argument_tags` or `keywords`
    OBJECT = enum.auto()  # {"name": NAME, `arguments_key`: ARGUMENTS}


Pieces = tuple[str | Slot, ...]
KEYWORD = r"[A-Za-z0-9_$@.:-]+"  # a pattern for the key of a keyword argument


class ArgumentTags(msgspec.Struct, frozen=True, kw_only=True):
    """The tags around each argument's key and value. A string stands there as it is, and any other value as JSON."""

    key: str
    end_key: str
    value: str = ""
    end_value: str
    padding: str = ""  # on both sides of a value, and no part of it
    gap: str = ""  # between one tag and the next
    python_literals: bool = False  # whether True, False and None stand for JSON's words too

    @property
    def after_key(self) -> str:
        return self.end_key + (self.value and self.gap + self.value) + self.padding

    @property
    def after_value(self) -> str:
        return self.padding + self.end_value + self.gap

    def write(self, arguments: str) -> str:
        """`arguments` is JSON text."""
        if (texts := _members(arguments)) is None:
            return arguments
        return "".join(
            self.key + key + self.after_key + (json.loads(text) if text.startswith('"') else text) + self.after_value
            for key, text in texts.items()
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """A model's way of writing tool calls: the opening, the calls with the separator between them, and the closing.

    The pieces are spaced as the templates space them. Any blanks may stand between them in a reply.
    """

    parser: str  # its name in --tool-call-parser
    sign: str | None = None  # a pattern, found where a template has written the call probe({"key": "marker"})
    hint: str | None = None  # a pattern, found where a template that writes no calls tells the model how to
    opening: tuple[str, ...] = ()
    call: Pieces
    separator: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    argument_tags: ArgumentTags | None = None
    keywords: bool = False  # whether the arguments are `(key=value, ...)`, with JSON values
    preamble: tuple[str, str] | None = None  # what goes before and after a turn's text, if calls follow it
    one_a_turn: bool = False

    @property
    def tag(self) -> str:
        """What the calls begin with. Without one, they stand at the start of the reply."""
        first = (*self.opening, *self.call)[0]
        return first if isinstance(first, str) else ""

    @property
    def literals(self) -> str:
        """All that is fixed in it, with spaces between the pieces."""
        tags = self.argument_tags
        around = (tags.key, tags.after_key, tags.after_value) if tags else ()
        return " ".join(piece for piece in (*self.opening, *self.call, *around, self.closing) if isinstance(piece, str))

    @property
    def example(self) -> str:
        return self.write([("NAME", '{"KEY": "VALUE"}' if self.argument_tags or self.keywords else "{...}")])

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Each call is a name and the JSON text of its arguments."""
        return "".join([*self.opening, self.separator.join(self._write_one(*call) for call in calls), self.closing])

    def _write_one(self, name: str, arguments: str) -> str:
        whole = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": {arguments}}}'
        slots = {Slot.NAME: name, Slot.ARGUMENTS: self._write_arguments(arguments), Slot.OBJECT: whole}
        return "".join(piece if isinstance(piece, str) else slots[piece] for piece in self.call)

    def _write_arguments(self, arguments: str) -> str:
        if self.keywords:
            texts = _members(arguments)
            return f"({arguments if texts is None else ', '.join(map('='.join, texts.items()))})"
        return self.argument_tags.write(arguments) if self.argument_tags else arguments


def _members(arguments: str) -> dict[str, str] | None:
    """The JSON text of each value. None if it is no object, and so has no keys."""
    try:
        values = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:
        return None
    return {key: bytes(value).decode() for key, value in values.items()}
