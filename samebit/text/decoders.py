"""Incremental decoding of tokens into text, at constant cost per token."""

import codecs
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Protocol


class Decoder(Protocol):
    @property
    def pending(self) -> bool:
        """Whether the tokens so far end in the middle of a character."""

    def feed(self, token: int) -> tuple[str, str]:
        """Returns the U+FFFD for earlier bytes that this token fails to complete, and then the token's new text."""

    def flush(self) -> str:
        """Gives up on the pending bytes."""


class ByteDecoder:
    """For tokenizers in which each token stands for fixed bytes."""

    def __init__(self, table: Mapping[int, bytes], skipped: Container[int], strip_space: bool) -> None:
        self._table = table
        self._skipped = skipped
        self._strip_space = strip_space
        self._pending = b""

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    def feed(self, token: int) -> tuple[str, str]:
        spelled = b"" if token in self._skipped else self._table.get(token, b"")
        if self._strip_space and spelled:
            spelled, self._strip_space = spelled.removeprefix(b" "), False
        broken = self.flush() if self._pending and not _may_be_utf8(self._pending + spelled[:1]) else ""
        data = self._pending + spelled
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return broken, text

    def flush(self) -> str:
        data, self._pending = self._pending, b""
        return data.decode(errors="replace")


def _may_be_utf8(data: bytes) -> bool:
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    return True


class WindowDecoder:
    """For any other tokenizer: a token's text is what it adds to the decoding of the few tokens before it."""

    _WINDOW = 8  # tokens; more than any one character takes

    def __init__(self, decode: Callable[[list[int]], str], skipped: Container[int], context: Sequence[int]) -> None:
        self._decode = decode
        self._skipped = skipped
        self._context = list(context)
        self._pending: list[int] = []

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    def feed(self, token: int) -> tuple[str, str]:
        if token in self._skipped:
            return "", ""
        self._pending.append(token)
        if len(self._pending) < self._WINDOW and self._decode(self._context + self._pending).endswith("\ufffd"):
            return "", ""
        return "", self.flush()

    def flush(self) -> str:
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        self._context = (self._context + self._pending)[-self._WINDOW :]
        self._pending = []
        return text
