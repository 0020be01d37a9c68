"""Reads one tool call in a given format."""

import string
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from samebit.frontend.chat_markup.reader import SPACE, Reader, Reading
from samebit.text.markup import CallFormat, Slot

_WORD = string.ascii_letters + string.digits + "_-.:/"


class Found(NamedTuple):
    """A call in the reader's text."""

    name: str
    arguments: str  # as the model wrote them
    end: int


class _Object(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class CallReader:
    """Looks for calls in a reader's text, and takes none of it."""

    def __init__(self, reader: Reader, names: Iterable[str]) -> None:
        self._reader = reader
        self._unusual_names = sorted((name for name in names if name.strip(_WORD)), key=len, reverse=True)

    def after(self, literals: Iterable[str], position: int) -> Reading[int | None]:
        """Where the literals end, if they come next. Blanks do not count."""
        for word in (word for literal in literals for word in literal.split()):
            position = yield from self._reader.after_any(SPACE, position)
            if not (yield from self._reader.has(word, position)):
                return None
            position += len(word)
        return position

    def call(self, written: CallFormat, position: int) -> Reading[Found | None]:
        reader, texts = self._reader, dict[Slot, str]()
        for piece in written.call:
            start = yield from reader.after_any(SPACE, position)
            # Models often end their turn without the closing tags, and a stop string may have taken them off.
            if texts.keys() & {Slot.ARGUMENTS, Slot.OBJECT} and not (yield from reader.reaches(start)):
                position = start
                break
            if isinstance(piece, str):
                end = yield from self.after([piece], start)
            else:
                end = yield from (self._after_word if piece in (Slot.NAME, Slot.ID) else self._after_object)(start)
                texts[piece] = reader.text[start:end]
            if end is None:
                return None
            position = end
        try:
            return Found(*_name_and_arguments(texts), position)
        except (msgspec.DecodeError, RecursionError):
            return None

    def _after_word(self, start: int) -> Reading[int | None]:
        for name in self._unusual_names:
            if (yield from self._reader.has(name, start)):
                return start + len(name)
        end = yield from self._reader.after_any(_WORD, start)
        return end if end > start else None

    def _after_object(self, start: int) -> Reading[int | None]:
        return (yield from self._reader.after_object(start)) if (yield from self._reader.has("{", start)) else None


def _name_and_arguments(texts: dict[Slot, str]) -> tuple[str, str]:
    if Slot.OBJECT in texts:
        written = msgspec.json.decode(texts[Slot.OBJECT], type=_Object)
        name, arguments = written.name, bytes(written.arguments or written.parameters or b"{}").decode()
        if arguments.startswith('"'):  # encoded twice, as on OpenAI's wire
            arguments = msgspec.json.decode(arguments)
    else:
        name, arguments = texts[Slot.NAME], texts[Slot.ARGUMENTS]
    msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    return name, arguments
