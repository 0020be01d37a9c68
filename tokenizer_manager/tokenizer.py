"""Turns what a client sent as a prompt into token ids, and into the text that an echo shows."""

import functools
import sys
from collections.abc import Iterator

import msgspec

from samebit.text.vocabulary import Vocabulary
from samebit.tokenizer_manager.chat_template import ChatTemplate
from samebit.tokenizer_manager.long_text import Tokens, tokenize

_JOINED_AT_ONCE = 4096  # tokens
_LEADS = ("\n", "0")  # to stand before a text. These seldom share a token with what follows


class Prompt(msgspec.Struct, frozen=True):
    """A tokenized prompt. `text` and `text_offsets` are filled only for an echo."""

    tokens: tuple[int, ...]
    text: str = ""
    text_offsets: tuple[int, ...] = ()


class Tokenizer:
    """A model's tokenizer and chat template."""

    def __init__(
        self, tokenizer_json: str, eos_token_id: int | None = None, chat_template: ChatTemplate | None = None
    ) -> None:
        self.json = tokenizer_json
        self.eos_token_id = eos_token_id
        self.chat_template = chat_template or ChatTemplate(None, {})
        self.vocabulary = Vocabulary(tokenizer_json)
        self._backend = self.vocabulary.tokenizer
        # A tokenizer that was saved during training may still carry these, and would cut or pad prompts silently.
        self._backend.no_truncation()
        self._backend.no_padding()

    def encode(self, text: str, add_special_tokens: bool | None, echo: bool, most: int = sys.maxsize) -> Prompt:
        """It may raise TooManyTokens for a text that has more than `most`."""
        tokens, offsets, covered = list[int](), [], 0
        for part in self.encode_in_parts(text, add_special_tokens, most):
            tokens += part.ids
            # The tokenizer's spans may leave out a token's spaces, and are empty for a token that it added.
            for start, end in part.spans if echo else ():
                offsets.append(min(start, covered) if start < end else covered)
                covered = max(covered, end)
        return Prompt(tuple(tokens), text if echo else "", tuple(offsets))

    def encode_in_parts(self, text: str, add_special_tokens: bool | None, most: int) -> Iterator[Tokens]:
        """With None for `add_special_tokens`, they are added, but no BOS to a text that begins with one."""
        before, after = self.added if add_special_tokens is not False else ([], [])
        parts = tokenize(self._backend, text, most)
        first = next(parts)
        if add_special_tokens or first.ids[: len(before)] != before:
            yield Tokens(before, [(0, 0)] * len(before))
        yield first
        del first  # whose spans hold its whole window
        yield from parts
        yield Tokens(after, [(0, 0)] * len(after))

    @functools.cached_property
    def added(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and those that go after it."""
        probe = self._backend.encode(f"{self._backend.id_to_token(0)}a")
        own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    def encode_continuation(self, text: str) -> tuple[int, ...]:
        """For a text that follows other tokens, and so must not get the space that SentencePiece puts ahead of one."""
        for lead in _LEADS if self._adds_space else ():
            own, whole = (self.encode(one, add_special_tokens=False, echo=False).tokens for one in (lead, lead + text))
            if whole[: len(own)] == own:
                return whole[len(own) :]
        return self.encode(text, add_special_tokens=False, echo=False).tokens

    @functools.cached_property
    def _adds_space(self) -> bool:
        return "".join(map(self.spelled, self.encode("a", add_special_tokens=False, echo=False).tokens))[:1] == " "

    def spelled(self, token: int) -> str:
        return self.vocabulary.spelling(token).decode(errors="replace")

    def text_of(self, tokens: tuple[int, ...], skip_special: bool, keep_markup: bool = False) -> str:
        decoder = self.vocabulary.decoder(skip_special, (), keep_markup)
        # Joined in parts, since a string for each of millions of tokens would be far larger than the text.
        parts = (tokens[start : start + _JOINED_AT_ONCE] for start in range(0, len(tokens), _JOINED_AT_ONCE))
        return "".join("".join(map("".join, map(decoder.feed, part))) for part in parts) + decoder.flush()

    def decode(self, tokens: tuple[int, ...]) -> Prompt:
        """For an echo."""
        decoder = self.vocabulary.decoder(skip_special=False, context=())
        pieces, offsets, length = [], [], 0
        for token in tokens:
            broken, text = decoder.feed(token)
            pieces += [broken, text]
            offsets.append(length + len(broken))
            length += len(broken) + len(text)
        return Prompt(tokens, "".join(pieces) + decoder.flush(), tuple(offsets))
