"""Reads one tool call in a given format."""

import string
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from samebit.frontend.chat_markup.keyword_arguments import KeywordArguments
from samebit.frontend.chat_markup.plan import Function
from samebit.frontend.chat_markup.reader import SPACE, Reader, Reading
from samebit.frontend.chat_markup.tagged_arguments import TaggedArguments
from samebit.text.markup.call_format import CallFormat, Slot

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

    def __init__(self, reader: Reader, functions: Iterable[Function]) -> None:
        self._reader = reader
        self.schemas = {function.name: function.parameters or {} for function in functions}
        self._unusual_names = sorted((name for name in self.schemas if name.strip(_WORD)), key=len, reverse=True)

    def call(self, written: CallFormat, position: int) -> Reading[Found | None]:
        reader, texts = self._reader, dict[Slot, str]()
        for number, piece in enumerate(written.call):
            start = yield from reader.after_any(SPACE, position)
            # Models often end their turn without the closing tags, and a stop string may have taken them off.
            if texts.keys() & {Slot.ARGUMENTS, Slot.OBJECT} and not (yield from reader.reaches(start)):
                position = start
                break
            if isinstance(piece, str):
                end = yield from reader.after([piece], start)
            elif piece is Slot.ARGUMENTS and written.argument_tags:
                arguments = TaggedArguments(reader, written.argument_tags, closing=str(written.call[number + 1]))
                end = yield from arguments.read(start)
                texts[piece] = "" if end is None else arguments.to_json(self.schemas.get(texts[Slot.NAME], {}))
            elif piece is Slot.ARGUMENTS and written.keywords:
                keywords = KeywordArguments(reader)
                end = yield from keywords.read(start)
                texts[piece] = keywords.to_json()
            else:
                end = yield from (self.after_name if piece in (Slot.NAME, Slot.ID) else reader.after_object)(start)
                texts[piece] = reader.text[start:end]
            if end is None:
                return None
            position = end
        try:
            return Found(*_name_and_arguments(texts), position)
        except (msgspec.DecodeError, RecursionError):
            return None

    def after_name(self, start: int) -> Reading[int | None]:
        if name := (yield from self._reader.which(self._unusual_names, start)):
            return start + len(name)
        end = yield from self._reader.after_any(_WORD, start)
        return end if end > start else None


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
