"""Incremental decoding of tokens into text, at constant cost per token."""

import codecs
from collections.abc import Container, Mapping, Sequence
from typing import Protocol

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Decoder(Protocol):
    """Turns one choice's tokens into text, a token at a time."""

    @property
    def pending(self) -> bool:
        """Whether the tokens so far end in the middle of a character."""

    def feed(self, token: int) -> tuple[str, str]:
        """Returns the U+FFFD for earlier bytes that this token fails to complete, and then the token's new text."""

    def flush(self) -> str:
        """Gives up on the pending bytes."""


class ByteDecoder:
    """A decoder for tokenizers in which each token stands for fixed bytes."""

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


class StreamDecoder:
    """A decoder for any other tokenizer, on the library's DecodeStream."""

    _MOST_PENDING = 8  # tokens; more than any one character takes

    def __init__(self, tokenizer: Tokenizer, skipped: Container[int], context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._pending: list[int] = []
        self._context = list(context)  # the latest tokens that spell whole characters
        while "\ufffd" in self._decode(self._context):  # byte fallback spoils a whole run that has one stray byte
            del self._context[0]
        self._restart(text_has_begun=bool(context))

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    def feed(self, token: int) -> tuple[str, str]:
        if token in self._skipped:
            return "", ""
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # it has no class for this: a stray byte has changed text that it had given out
            return "", self.flush()
        if text is None:
            return "", self.flush() if len(self._pending) == self._MOST_PENDING else ""
        self._context, self._pending = self._pending, []
        return "", text

    def flush(self) -> str:
        pending, self._pending = self._pending, []
        before, text = self._decode(self._context), self._decode(self._context + pending)
        self._restart(text_has_begun=bool(pending))
        return text[len(before) :] if text.startswith(before) else self._decode(pending)

    def _restart(self, text_has_begun: bool) -> None:
        if text_has_begun and not self._context:  # any whole token will do to keep the next one's leading space
            tokens = range(self._tokenizer.get_vocab_size())
            self._context = [next((token for token in tokens if self._decode([token]).strip().isalnum()), 0)]
        self._stream = DecodeStream(self._context)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))
