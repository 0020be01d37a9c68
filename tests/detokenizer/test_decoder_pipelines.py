"""Incremental decoding against `tokenizer.decode`, over decoders that are put together at random."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from samebit.tokenizer_manager.tokenizer import Tokenizer as OurTokenizer

WORDS = ["▁ebb", "▁", "▁▁", "ebb", "▁a▁b", "##s", "tide</w>", ".", "'", "▁潮"]
NAMES = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
SPACES = [
    lambda: decoders.Replace("▁", " "),
    lambda: decoders.Metaspace(),
    lambda: decoders.Metaspace(prepend_scheme="never"),
    lambda: decoders.WordPiece(cleanup=False),
    lambda: decoders.BPEDecoder(),
]


def pipeline(draw):
    steps = [draw.choice(SPACES)()]
    if draw.random() < 0.8:
        steps.insert(draw.randrange(2), decoders.ByteFallback())
    if draw.random() < 0.6:
        steps += [decoders.Fuse(), *[decoders.Strip(" ", 1, 0)] * draw.randrange(2)]
    return steps


def with_decoder(steps):
    tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in NAMES], unk_id=0, byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def as_bytes(text):
    return [2 + byte for byte in text.encode()]


def test_a_run_of_bytes_with_the_fallback_first():
    tokenizer = with_decoder([decoders.ByteFallback(), decoders.Replace("▁", " "), decoders.Fuse()])
    assert OurTokenizer(tokenizer.to_str()).decode(tuple(as_bytes("潮が満ちてきた"))).text == "潮が満ちてきた"


@pytest.mark.parametrize("seed", range(40))
def test_any_pipeline_decodes_as_the_tokenizer_does(seed):
    draw = random.Random(seed)
    tokenizer = with_decoder(pipeline(draw))
    ours = OurTokenizer(tokenizer.to_str())
    units = [[1], *([NAMES.index(word)] for word in WORDS), *map(as_bytes, ["潮", "が満", "🌊", "é", "A", "\n", " "])]
    for _ in range(50):
        tokens = [token for unit in draw.choices(units, k=draw.randint(1, 14)) for token in unit]
        skip = draw.random() < 0.5
        assert ours.text_of(tuple(tokens), skip) == tokenizer.decode(tokens, skip), (tokenizer.decoder, tokens)
