"""What each token spells: its bytes, its label in logprobs, and decoders that turn tokens into text."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers

from samebit.text.decoders import ByteDecoder, Decoder, StreamDecoder
from samebit.text.markup import harmony
from samebit.text.markup.formats import TAGS

_Spell = Callable[[str], bytes]
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """A tokenizer's tokens as bytes, labels and text.

    A model may have more ids than its tokenizer has tokens. Those spell nothing.
    """

    def __init__(self, tokenizer_json: str) -> None:
        self.tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = frozenset(token for token, entry in added.items() if entry.special)
        # Only then are harmony's tags markup, since Phi has an <|end|> too.
        self.has_harmony = any(entry.content == harmony.CHANNEL for entry in added.values())
        tags, turn_ends = (TAGS.union(harmony.TAGS), harmony.TURN_ENDS) if self.has_harmony else (TAGS, ())
        self.turn_ends = {token for token, entry in added.items() if entry.content in turn_ends}
        self.special_but_markup = frozenset(token for token in self._special if added[token].content not in tags)
        self._pieces: dict[int, str] = {token: piece for piece, token in self.tokenizer.get_vocab().items()}
        self.longest_piece = max(map(len, self._pieces.values()))

        decoder = self.tokenizer.decoder
        spelling = _spelling(json.loads(decoder.__getstate__())) if decoder else None
        self._bytes: list[bytes] | None = None
        self._spell_first: _Spell | None = None
        if spelling:
            spell, self._spell_first = spelling
            # A list, in which a token's bytes are fewer cache misses away than in a dict.
            self._bytes = [spell(self._pieces.get(token, "")) for token in range(max(self._pieces) + 1)]
            for token in added if spell is _byte_level else ():
                self._bytes[token] = added[token].content.encode()

    def decoder(self, skip_special: bool, context: Sequence[int], keep_markup: bool = False) -> Decoder:
        """Decodes the tokens that follow `context`, which is empty at the start of a text."""
        skipped = self.skipped(skip_special, keep_markup)
        if self._bytes is None:
            return StreamDecoder(self.tokenizer, skipped, context)
        spell = None if context else self._spell_first
        return ByteDecoder(self._bytes, skipped, spell and (lambda token: spell(self._pieces[token])))

    def skipped(self, skip_special: bool, keep_markup: bool) -> frozenset[int]:
        """The tokens that a text leaves out."""
        return frozenset() if not skip_special else self.special_but_markup if keep_markup else self._special

    @property
    def spells_bytes(self) -> bool:
        """Whether each token stands for fixed bytes, whatever its neighbours are."""
        return self._bytes is not None

    def spelling(self, token: int) -> bytes:
        if self._bytes is None:
            return self._pieces.get(token, "").encode()
        return self._bytes[token] if token < len(self._bytes) else b""

    def labels(self, size: int) -> list[str]:
        """A label for each id, no two alike: its text, or else its bytes, or else its id."""
        labels: list[str] = []
        taken: set[str] = set()
        for token in range(size):
            piece = self._pieces.get(token, "")
            label = piece if self._bytes is None else _label(self.spelling(token), piece)
            if not label or label in taken or label.startswith("token_id:"):
                label = f"token_id:{token}"
            labels.append(label)
            taken.add(label)
        return labels


def _label(spelled: bytes, piece: str) -> str:
    text = spelled.decode(errors="replace")
    # SentencePiece has both `A` and the fallback `<0x41>`; the text goes to the first.
    if text.encode() == spelled and not (len(spelled) == 1 and _BYTE_TOKEN.fullmatch(piece)):
        return text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + number): byte for number, byte in enumerate(hidden)}


_ALPHABET = _byte_level_alphabet()


def _byte_level(piece: str) -> bytes:
    try:
        return bytes(map(_ALPHABET.__getitem__, piece))
    except KeyError:
        return piece.encode()


def _spelling(decoder: dict[str, Any]) -> tuple[_Spell, _Spell | None] | None:
    """How a piece becomes bytes, and how a text's first does if that differs. None for a decoder that we don't know."""
    steps = decoder["decoders"] if decoder["type"] == "Sequence" else [decoder]
    match steps:
        case [{"type": "ByteLevel"}]:
            return _byte_level, None
        case [{"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}]:
            first = None if scheme == "never" else lambda piece: piece.replace(space, "").encode()
            return lambda piece: piece.replace(space, " ").encode(), first
        case [
            {"type": "Replace", "pattern": {"String": space}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *rest,
        ] if rest in ([], [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]):

            def spell(piece: str) -> bytes:
                byte = _BYTE_TOKEN.fullmatch(piece)
                return bytes.fromhex(byte[1]) if byte else piece.replace(space, " ").encode()

            return spell, (lambda piece: spell(piece).removeprefix(b" ")) if rest else None
    return None
