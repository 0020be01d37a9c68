"""Turns what a client sent as a prompt into token ids, and into the text that an echo shows."""

import msgspec

from samebit.text.vocabulary import Vocabulary
from samebit.tokenizer_manager.chat_template import ChatTemplate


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

    def encode(self, text: str, add_special_tokens: bool, echo: bool) -> Prompt:
        # Unlike `encode`, the batch form lets go of the GIL.
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        if not echo:
            return Prompt(tuple(encoding.ids))
        # The tokenizer's spans may leave out a token's spaces, and are empty for a token that it added.
        offsets, covered = [], 0
        for start, end in encoding.offsets:
            offsets.append(min(start, covered) if start < end else covered)
            covered = max(covered, end)
        return Prompt(tuple(encoding.ids), text, tuple(offsets))

    def decode(self, tokens: tuple[int, ...], skip_special: bool = False) -> Prompt:
        decoder = self.vocabulary.decoder(skip_special, context=())
        pieces, offsets, length = [], [], 0
        for token in tokens:
            broken, text = decoder.feed(token)
            pieces += [broken, text]
            offsets.append(length + len(broken))
            length += len(broken) + len(text)
        return Prompt(tokens, "".join(pieces) + decoder.flush(), tuple(offsets))
