"""Long texts, which are tokenized in windows, and the special tokens around a text."""

import itertools
import random
import sys
import threading

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from samebit.base.errors import InvalidRequest
from samebit.config.model_files import find_model
from samebit.tokenizer_manager import long_text
from samebit.tokenizer_manager.tokenizer import Tokenizer

from support import toy_tokenizers
from support.client import GENERATE, open_request, refusal, until, whole
from support.scripted import Ring

WORDS = [
    "Sea",
    "weed",
    " tea",
    " marsh",
    "'s",
    ". ",
    "\n",
    "\r\n",
    " ",
    "7",
    "潮",
    "が満ち",
    "🌊",
    "é",
    "=",
    "a",
    "<s>",
]
# Digits go in threes from the right, and blanks up to their last newline.
SPLIT = r"\d{1,3}(?=(?:\d{3})*(?!\d))|\s*[\r\n]+| ?\p{L}+|\s+(?!\S)|\s+|[^\s\p{L}\d]+"


def any_text(rng, words, longest_run):
    return "".join(
        word * (rng.randrange(longest_run) if rng.random() < 0.03 else 1) for word in rng.choices(WORDS, k=words)
    )


def trained(kind):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if kind == "sentencepiece":  # the whole text is one word
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        split = pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>"], max_token_length=9, show_progress=False)
    tokenizer.train_from_iterator([any_text(random.Random(0), 3000, 30)], trainer)
    return tokenizer


def check_windows(tokenizer, text):
    parts, whole = list(long_text.tokenize(tokenizer, text, 10**9)), tokenizer.encode(text, add_special_tokens=False)
    assert [token for part in parts for token in part.ids] == whole.ids
    assert [span for part in parts for span in part.spans] == whole.offsets
    return len(parts)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "unigram"])
def test_windows_give_the_tokens_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(long_text, "_WINDOW", 150)
    monkeypatch.setattr(long_text, "_MARGIN", 12)
    rng, tokenizer = random.Random(1), toy_tokenizers.sentencepiece() if kind == "unigram" else trained(kind)
    assert sum(check_windows(tokenizer, any_text(rng, 150, 200)) for _ in range(100)) > 400


@pytest.mark.slow
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_windows_give_the_tokens_of_real_tokenizers(model):
    tokenizer, rng = tokenizers.Tokenizer.from_file(str(find_model(model) / "tokenizer.json")), random.Random(2)
    assert check_windows(tokenizer, any_text(rng, 80000, 50)) > 10
    assert check_windows(tokenizer, any_text(rng, 1500, 9000)) > 5


async def test_a_prompt_that_cannot_fit_is_refused_after_its_first_window(ring, client):
    tokenizer, read = ring.manager.tokenizer, []

    class Watched:
        def encode_batch(self, texts, **options):
            read.extend(texts)
            return toy_tokenizers.TOY.encode_batch(texts, **options)

        def __getattr__(self, name):
            return getattr(toy_tokenizers.TOY, name)

    tokenizer._backend, tokenizer.vocabulary.longest_piece = Watched(), 500
    assert "maximum context length is 8192" in (await refusal(client, prompt="潮" * 10**6))[1]
    assert sum(map(len, read)) < 20000


async def test_the_route_tokenizes_a_long_text_whole(client):
    text = any_text(random.Random(3), 12000, 50)
    reply, expected = (
        await whole(client, "/tokenize", prompt=[text, ""], return_token_strs=True),
        toy_tokenizers.TOY.encode(text),
    )
    assert (reply["tokens"], reply["token_strs"]) == ([expected.ids, []], [expected.tokens, []])
    assert reply["count"] == [len(expected.ids), 0]


async def test_the_route_stops_tokenizing_when_its_client_leaves(ring, client, monkeypatch):
    windows, left, ended = [], threading.Event(), threading.Event()

    def watched(*_):
        try:
            for number in range(100):
                windows.append(number)
                left.wait(30)
                yield long_text.Tokens([1], [(0, 1)])
        finally:
            ended.set()

    monkeypatch.setattr(ring.manager.tokenizer, "encode_in_parts", watched)
    _, writer = await open_request(client.port, "/tokenize", b'{"prompt": "Salt"}')
    await until(lambda: windows)
    writer.transport.abort()
    await until(lambda: ring.load_limit.requests == 0)
    left.set()
    await until(ended.is_set)
    assert windows == [0]


def test_a_long_text_is_never_an_object_for_each_of_a_window_s_spans():
    """Python's allocator would keep that memory."""
    before = sys.getallocatedblocks()
    parts = long_text.tokenize(toy_tokenizers.TOY, "潮が満ち" * 10**4, 10**9)
    assert all(len(part.ids) > 5000 > sys.getallocatedblocks() - before for part in itertools.islice(parts, 3))


def test_a_run_that_no_window_can_join_is_refused(monkeypatch):
    monkeypatch.setattr(long_text, "_WIDEST", 1 << 16)
    with pytest.raises(InvalidRequest, match="too long to tokenize"):
        list(long_text.tokenize(toy_tokenizers.TOY, " " * 10**6, 10**9))
    assert check_windows(toy_tokenizers.TOY, "12 345 6\n" * 10**4) > 1


async def test_a_text_that_begins_with_bos_gets_no_second_unless_that_is_asked_for():
    async with Ring(tokenizer=toy_tokenizers.sentencepiece()).serve() as client:

        async def leading(text, **fields):
            [choice] = (await whole(client, prompt=text, return_token_ids=True, echo=True, logprobs=0, **fields))[
                "choices"
            ]
            assert (await whole(client, "/tokenize", prompt=text, **fields))["tokens"] == choice["prompt_token_ids"]
            assert len(choice["logprobs"]["text_offset"]) == len(choice["logprobs"]["tokens"])
            return choice["prompt_token_ids"].count(1)

        assert [await leading(text) for text in ("Salt", "<s>Salt", "<s><s>Salt", "Salt<s>")] == [1, 1, 2, 2]
        assert [await leading("<s>Salt", add_special_tokens=added) for added in (None, True, False)] == [1, 2, 1]
        assert (await whole(client, GENERATE, text="<s>Salt", return_prompt_token_ids=True))["prompt_token_ids"].count(
            1
        ) == 1


@pytest.mark.parametrize("template", ["<s> $A </s>", "$A </s>", "<s> <unk> $A", "$A"])
@pytest.mark.parametrize("text", ["Salt marsh", ""])
def test_special_tokens_are_added_as_the_tokenizer_adds_them(template, text):
    theirs = toy_tokenizers.sentencepiece()
    theirs.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<unk>", 0), ("<s>", 1), ("</s>", 2)]
    )
    assert [*Tokenizer(theirs.to_str()).encode(text, True, echo=False).tokens] == theirs.encode(text).ids
