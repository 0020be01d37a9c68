"""Reads the header of a message."""

from dataclasses import dataclass

from samebit.frontend.chat_markup.calls import CallReader
from samebit.frontend.chat_markup.reader import SPACE, Reader, Reading
from samebit.text.markup.harmony import ASSISTANT, CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, TO

_CHANNELS = {CHANNEL + name: name for name in ("analysis", "commentary", "final")}
_CONTENT_TYPES = (CONSTRAIN, "json", "JSON", "code")


@dataclass(slots=True)
class Header:
    """A header in the reader's text."""

    start: int  # after the role
    end: int = 0
    channel: str = ""
    recipient: str = ""


def read_header(reader: Reader, finder: CallReader, position: int) -> Reading[Header | None]:
    """The role may be missing, since the prompt has the first one. The recipient is before or after the channel."""
    position = (yield from reader.after([ASSISTANT], position)) or position
    header = Header(position)
    while True:
        position = yield from reader.after_any(SPACE, position)
        known = [*_CHANNELS, *(() if header.recipient else (TO + FUNCTIONS, TO))]
        known += [MESSAGE, *_CONTENT_TYPES] if header.channel or header.recipient else []
        if (word := (yield from reader.which(known, position))) is None:
            return None
        start, position = position, position + len(word)
        if word == MESSAGE:
            header.end = position
            return header
        if word.startswith(TO):
            if (end := (yield from finder.after_name(position))) is None:
                return None
            header.recipient, position = reader.text[start + len(TO) : end], end
        header.channel = _CHANNELS.get(word, header.channel)
