"""A Mistral folder as they are published, with a trained SentencePiece model, through a real server."""

import json

import pytest
import sentencepiece
import transformers

from support.client import CHAT, streamed, whole
from support.models import PASSAGE, reference_logprobs, tiny_mistral
from support.server import launch

TEMPLATE = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
TEXT = "The tide was out, said Zoë: 潮 €2 🦀"


@pytest.fixture(scope="module")
def model():
    return tiny_mistral(vocab_size=480, bos_token_id=1, eos_token_id=2)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    model.save_pretrained(folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGE.splitlines()), model_prefix=folder / "tokenizer", model_type="bpe",
        vocab_size=480, byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
    )  # fmt: skip
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with launch(folder) as server:
        yield server


@pytest.fixture
async def client(server):
    async with server.client() as client:
        yield client


async def test_ids_text_and_logprobs_are_those_of_sentencepiece_and_transformers(client, folder, model):
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    body = {"prompt": TEXT, "n": 8, "seed": 1, "max_tokens": 40, "echo": True, "logprobs": 2, "return_token_ids": True}
    body["allowed_token_ids"] = [token for token in range(3, 480) if not pieces.is_byte(token)]
    choices = (await whole(client, **body))["choices"]
    assert (await streamed(client, **body))["choices"] == choices
    for choice in choices:
        tokens = choice["prompt_token_ids"] + choice["token_ids"]
        assert choice["prompt_token_ids"] == [1, *pieces.encode(TEXT)]
        assert choice["text"] == pieces.decode(tokens)
        reference = [
            row[token].item() for row, token in zip(reference_logprobs(model, tokens), tokens[1:], strict=True)
        ]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(reference, abs=1e-3)
    assert any(choice["text"].startswith(TEXT + " ") for choice in choices), "a first token should have a space"


async def test_a_chat_has_one_bos_and_each_byte_token_its_own_byte(client, folder):
    messages = [{"role": "user", "content": TEXT}]
    body = {"messages": messages, "guided_choice": ["🦀 tide"], "logprobs": True, "return_token_ids": True}
    answer = await streamed(client, CHAT, **body)
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False)
    assert answer["prompt_token_ids"] == expected and expected.count(1) == 1
    [choice] = answer["choices"]
    spelled = [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]]
    assert (choice["message"]["content"], spelled[:4]) == ("🦀 tide", [b"\xf0", b"\x9f", b"\xa6", b"\x80"])
    assert b"".join(spelled) == "🦀 tide</s>".encode()
