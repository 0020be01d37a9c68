"""Small real tokenizers whose pieces are chosen to split words and characters awkwardly."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WORDS = ["Sea", "weed", " tea", "Salt", " marsh", "s", " is", " green", ".", " we", "ed"]


def byte_level():
    """GPT-2's kind. Ids 0 to 255 are the bytes themselves."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    spare = iter(range(256, 512))
    letters = [chr(byte if byte in visible else next(spare)) for byte in range(256)]
    pieces = [*(word.encode() for word in WORDS if len(word) > 1), b" \xe2\x82", b"\xac and \xe2"]
    names = letters + ["".join(letters[byte] for byte in piece) for piece in pieces]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<end>", "<pad>"])
    return tokenizer


def with_special(tags):
    """The byte-level one, with up to five special tokens in the place of words."""
    text = byte_level().to_str()
    for word, tag in zip(["Salt", "weed", "ed", "Ġtea", "Ġis"], tags, strict=False):
        text = text.replace(f'"{word}"', f'"{tag}"')
    tokenizer = Tokenizer.from_str(text)
    tokenizer.add_special_tokens(tags)
    return tokenizer


def sentencepiece():
    """Llama 2's kind, with byte fallback and a BOS."""
    words = ["▁Salt", "▁marsh", "▁oak", "oak", "▁", "A"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in names], unk_id=0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def metaspace():
    tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in ["<unk>", "▁sea", "weed", "▁tea"]], unk_id=0))
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def wordpiece():
    """A decoder in which a token's text depends on its neighbours."""
    names = ["[UNK]", "sea", "##weed", "tea", "."]
    tokenizer = Tokenizer(models.WordPiece({name: token for token, name in enumerate(names)}, unk_token="[UNK]"))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


TOY = byte_level()
EOS, END, PAD = map(TOY.token_to_id, ["<eos>", "<end>", "<pad>"])
VOCAB_SIZE = TOY.get_vocab_size() + 3  # models often have spare ids


def ids(*pieces):
    """One toy token per piece. A piece that is a number is an id."""
    encoded = [[piece] if isinstance(piece, int) else TOY.encode(piece).ids for piece in pieces]
    return [token for [token] in encoded]
