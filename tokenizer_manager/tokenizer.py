"""Turns what a client sent as a prompt into token ids, and into the text that an echo shows."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from samebit.base.errors import FatalError
from samebit.config.model_files import without_byte_order_marks
from samebit.text.vocabulary import Vocabulary
from samebit.tokenizer_manager.chat_template import ChatTemplate


class Prompt(msgspec.Struct, frozen=True):
    """A tokenized prompt. `text` and `text_offsets` are filled only for an echo."""

    tokens: tuple[int, ...]
    text: str = ""
    text_offsets: tuple[int, ...] = ()


def auto_tokenizer(folder: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    with without_byte_order_marks(Path(folder)) as readable:
        return AutoTokenizer.from_pretrained(readable, trust_remote_code=trust_remote_code)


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

    @classmethod
    def load(cls, folder: str, chat_template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
        """Through AutoTokenizer, which amends tokenizer.json from the other files, so that ids match the trainer's."""
        try:
            loaded = auto_tokenizer(folder, trust_remote_code)
            backend = loaded.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise every kind for a bad file
            cause = " ".join(str(error).split())[:200]
            if "trust_remote_code" in str(error):
                cause = "it has code of its own, which runs only with --trust-remote-code"
            raise FatalError(f"cannot load a tokenizer from {folder}: {cause}") from None
        if backend.get_vocab_size() <= len(loaded.added_tokens_decoder):
            raise FatalError(f"{folder} has no tokenizer files")  # transformers made up an empty one
        template = ChatTemplate(chat_template or loaded.chat_template, loaded.special_tokens_map)
        if chat_template and (fault := template.syntax_error()):
            raise FatalError(f"the chat template is not valid Jinja: {fault}")
        return cls(backend.to_str(), loaded.eos_token_id, template)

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
