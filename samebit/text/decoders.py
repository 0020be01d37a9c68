"""Incremental decoding of tokens into text, at constant cost per token."""

import codecs
import copy
import functools
from collections.abc import Callable, Container, Sequence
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

    def __init__(
        self, table: Sequence[bytes], skipped: Container[int], spell_first: Callable[[int], bytes] | None
    ) -> None:
        """`spell_first` is for the first token of a text, where that differs from the table."""
        self._table = table
        self._skipped = skipped
        self._spell_first = spell_first
        self._pending = b""

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    def feed(self, token: int) -> tuple[str, str]:
        spelled = b"" if token in self._skipped or token >= len(self._table) else self._table[token]
        if self._spell_first and spelled:
            spelled, self._spell_first = self._spell_first(token), None
        if not self._pending and spelled.isascii():
            return "", spelled.decode()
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

    def __copy__(self) -> "StreamDecoder":
        twin = object.__new__(StreamDecoder)
        vars(twin).update(vars(self), _pending=list(self._pending), _stream=copy.copy(self._stream))
        return twin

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
        if text.isspace():
            self._restart(text_has_begun=True)
        return "", text

    def flush(self) -> str:
        pending, self._pending = self._pending, []
        before, text = self._decode(self._context), self._decode(self._context + pending)
        self._restart(text_has_begun=bool(pending))
        return text[len(before) :] if text.startswith(before) else self._decode(pending)

    def _restart(self, text_has_begun: bool) -> None:
        # Decoders strip blanks from the start of a text. Any word ahead of them keeps them, and those that follow.
        if text_has_begun and not self._decode(self._context).strip():
            self._context = [self._any_word, *self._context]
        self._stream = DecodeStream(self._context)

    @functools.cached_property
    def _any_word(self) -> int:
        tokens = range(self._tokenizer.get_vocab_size())
        return next((token for token in tokens if self._decode([token]).strip().isalnum()), 0)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))
