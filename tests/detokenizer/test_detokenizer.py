"""Incremental decoding against each tokenizer's own, and chunk cutting against a plain search of the whole text."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from samebit.base.generation import GenerationParams, TokenResult
from samebit.config.model_files import find_model
from samebit.detokenizer.chunker import Chunker
from samebit.protocol.messages import Sampled
from samebit.text.vocabulary import Vocabulary
from samebit.tokenizer_manager.tokenizer import Tokenizer
from samebit.tokenizer_manager.tokenizer_files import load_tokenizer

from support import toy_tokenizers
from support.models import GPT2, PASSAGE, SMOL
from support.toy_tokenizers import PAD, TOY, VOCAB_SIZE, ids

TOY_VOCABULARY = Vocabulary(TOY.to_str())
PIECES = toy_tokenizers.sentencepiece()
awkward_tokens = st.sampled_from([*b"ast ", 0xE2, 0x82, 0xAC, 0xED, 0xA0, 0xF0, 0x9F, 0xFF, *range(256, VOCAB_SIZE)])


def cut(vocabulary, tokens, context=(0,), **params):
    params = GenerationParams(**params)
    chunker, chunks = Chunker(0, 0, params, vocabulary, context), []
    for position, token in enumerate(tokens):
        finish_reason = "length" if position == len(tokens) - 1 else None
        if chunk := chunker.feed(Sampled(0, 0, position, TokenResult(token, -1.0 - position), finish_reason, "1")):
            chunks.append(chunk)
            if chunk.finish_reason:
                break
    return chunks


def text_of(*args, **kwargs):
    return "".join(chunk.text for chunk in cut(*args, **kwargs))


@given(st.lists(awkward_tokens, min_size=1, max_size=20), st.booleans())
def test_each_chunk_has_the_text_of_its_own_tokens(tokens, skip):
    chunks = cut(TOY_VOCABULARY, tokens, skip_special_tokens=skip, stop=("weedy", "€!"))
    assert [result for chunk in chunks for result in chunk.results] == [
        TokenResult(t, -1.0 - i) for i, t in enumerate(tokens)
    ]
    assert [chunk.start for chunk in chunks] == [0] + [chunk.end for chunk in chunks[:-1]]
    assert "".join(chunk.text for chunk in chunks) == TOY.decode(tokens, skip)
    for chunk in chunks:
        assert chunk.text == TOY.decode(tokens[chunk.start : chunk.end], skip)
        assert chunk.text_offsets[0] == len(TOY.decode(tokens[: chunk.start], skip))


@given(
    st.lists(st.sampled_from(ids("w", "e", "d", "weed", " we", "ed", PAD)), min_size=1, max_size=14),
    st.lists(st.text("wed ", min_size=1, max_size=5), min_size=1, max_size=3),
    st.integers(0, 4),
)
def test_a_choice_stops_at_the_first_token_that_completes_a_stop_string(tokens, stops, min_tokens):
    expected = (len(tokens), TOY.decode(tokens), None)
    for end in range(len(tokens), min_tokens, -1):
        text, old = TOY.decode(tokens[:end]), len(TOY.decode(tokens[: end - 1]))
        found = [(i, s) for s in stops for i in range(len(text)) if text.startswith(s, i) and i + len(s) > old]
        if found:
            expected = (end, text[: min(found)[0]], min(found)[1])
    chunks = cut(TOY_VOCABULARY, tokens, stop=tuple(stops), min_tokens=min_tokens)
    assert (chunks[-1].end, "".join(chunk.text for chunk in chunks), chunks[-1].stop_reason) == expected
    assert all(offset <= len(expected[1]) for chunk in chunks for offset in chunk.text_offsets)


@pytest.mark.parametrize("byte", [0xFF, 0xE2, 0x80])
def test_a_run_of_invalid_bytes_is_not_held_back(byte):
    chunks = cut(TOY_VOCABULARY, [byte] * 8192)
    assert "".join(chunk.text for chunk in chunks) == "\ufffd" * 8192
    assert max(chunk.end - chunk.start for chunk in chunks) <= 2


def test_sentencepiece_keeps_the_space_after_a_prompt_and_after_a_skipped_token():
    vocabulary, (salt, marsh, end) = Vocabulary(PIECES.to_str()), map(PIECES.token_to_id, ["▁Salt", "▁marsh", "</s>"])
    assert text_of(vocabulary, [marsh], [salt]) == " marsh"
    assert text_of(vocabulary, [end, marsh], [salt]) == " marsh"
    assert text_of(vocabulary, [end, marsh], [salt], skip_special_tokens=False) == "</s> marsh"


@given(st.lists(st.sampled_from(["Salt", " marsh", " ", "oak", "€", "🌊", "\n", "A"]), min_size=1).map("".join))
def test_sentencepiece_with_byte_fallback_decodes_as_the_tokenizer_does(text):
    tokens = PIECES.encode(text, add_special_tokens=False).ids
    assert text_of(Vocabulary(PIECES.to_str()), tokens, context=()) == PIECES.decode(tokens) == text


@pytest.mark.parametrize("make", [toy_tokenizers.metaspace, toy_tokenizers.wordpiece])
def test_other_decoders_decode_as_the_tokenizer_does(make):
    tokenizer = make()
    tokens = [1, *random.Random(0).choices(range(1, tokenizer.get_vocab_size()), k=60)]
    vocabulary = Vocabulary(tokenizer.to_str())
    assert text_of(vocabulary, tokens[:3], context=()) + text_of(
        vocabulary, tokens[3:], tokens[:3]
    ) == tokenizer.decode(tokens)


def test_the_fallback_holds_back_a_split_character():
    unknown = toy_tokenizers.byte_level()
    unknown.decoder = toy_tokenizers.decoders.Sequence([unknown.decoder, toy_tokenizers.decoders.Fuse()])
    chunks = cut(Vocabulary(unknown.to_str()), ids("Sea", 0xE2, 0x82, 0xAC, "."))
    assert [(chunk.text, chunk.end) for chunk in chunks] == [("Sea", 1), ("€", 4), (".", 5)]


def with_unusual_byte_fallback():
    tokenizer, steps = toy_tokenizers.sentencepiece(), toy_tokenizers.decoders
    tokenizer.decoder = steps.Sequence([steps.ByteFallback(), steps.Replace("▁", " "), steps.Fuse()])
    return Vocabulary(tokenizer.to_str())


@given(st.lists(st.sampled_from(["潮", "🌊", "é", " marsh", "A"]), min_size=1).map("".join), st.integers(0, 9))
def test_the_fallback_keeps_long_runs_of_bytes_whole(text, context):
    before, tokens = ([3 + byte for byte in part.encode()] for part in ("潮が満", text))
    assert text_of(with_unusual_byte_fallback(), tokens, before[context:]) == text


def test_the_fallback_gets_over_stray_bytes_and_does_not_hold_them_back():
    tide, marsh = [3 + byte for byte in "潮".encode()], PIECES.token_to_id("▁marsh")
    assert text_of(with_unusual_byte_fallback(), [*tide, 3 + 0xFF, marsh, marsh]) == "潮\ufffd marsh marsh"
    assert [chunk.text for chunk in cut(with_unusual_byte_fallback(), [3 + 0xFF] * 20)] == [
        "\ufffd" * n for n in (8, 8, 4)
    ]


def test_the_fallback_keeps_the_space_after_half_a_character():
    tokenizer, steps = toy_tokenizers.sentencepiece(), toy_tokenizers.decoders
    tokenizer.decoder = steps.Sequence([steps.ByteFallback(), steps.Metaspace()])
    vocabulary, (salt, marsh) = Vocabulary(tokenizer.to_str()), map(PIECES.token_to_id, ["▁Salt", "▁marsh"])
    assert text_of(vocabulary, [marsh], ()) == "marsh"
    assert text_of(vocabulary, [marsh], [salt, 3 + 0xE2]) == " marsh"
    assert text_of(vocabulary, [3 + 0xFF] * 8 + [marsh], ()) == "\ufffd" * 8 + " marsh"


def test_labels_never_collide():
    labels = Vocabulary(PIECES.to_str()).labels(PIECES.get_vocab_size() + 2)
    assert len(set(labels)) == len(labels)
    pieces = ["▁oak", "oak", "A", "<0x41>", "<0xE2>", "</s>"]
    assert [labels[PIECES.token_to_id(piece)] for piece in pieces] == [
        " oak",
        "oak",
        "A",
        r"bytes:\x41",
        r"bytes:\xe2",
        "</s>",
    ]
    assert labels[-1] == f"token_id:{len(labels) - 1}"


def test_an_echo_gives_each_token_its_place_in_the_text_as_it_was_sent():
    assert Tokenizer(TOY.to_str()).encode("Salt marsh €<eos>", True, True).text_offsets == (0, 4, 10, 11, 11, 11, 12)
    prompt = Tokenizer(PIECES.to_str()).encode("Salt marsh", add_special_tokens=True, echo=True)
    assert (prompt.tokens[0], prompt.text, prompt.text_offsets) == (1, "Salt marsh", (0, 0, 4))


def test_truncation_and_padding_saved_with_a_tokenizer_are_ignored():
    saved = toy_tokenizers.byte_level()
    saved.enable_truncation(2)
    saved.enable_padding(length=9)
    assert Tokenizer(saved.to_str()).encode("Salt marsh is", True, False).tokens == tuple(ids("Salt", " marsh", " is"))


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_real_tokenizers_encode_and_decode_as_transformers_does(model):
    folder = str(find_model(model))
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    prompt = ours.encode(PASSAGE, add_special_tokens=True, echo=True)
    assert list(prompt.tokens) == theirs.encode(PASSAGE)
    assert ours.decode(prompt.tokens) == prompt
    everything = random.Random(0).sample(range(len(theirs)), len(theirs))
    for skip in True, False:
        expected = theirs.decode(everything, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
        assert text_of(ours.vocabulary, everything, skip_special_tokens=skip) == expected
    assert len(set(ours.vocabulary.labels(len(theirs)))) == len(theirs)
