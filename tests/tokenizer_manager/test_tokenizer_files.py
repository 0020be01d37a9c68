"""A folder's tokenizer gives the ids of its tokenizer.json, whatever class the other files name.

This imports neither torch nor a model, so that it is quick to run on other versions of transformers.
"""

import json

import pytest
import sentencepiece
import tokenizers

from samebit.base.errors import FatalError
from samebit.tokenizer_manager.tokenizer_files import auto_tokenizer, load_tokenizer

from support import toy_tokenizers

TEXTS = ["Seaweed tea is green.", " Salt  marsh\n\n1234 潮 e\u0301", "<s>oak</s> oak<eos>A"]
CLASSES = ["LlamaTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer", "PreTrainedTokenizerFast", None]


def write(folder, model_type, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "hidden_size": "72"}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("class_name", CLASSES)
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize("make", [toy_tokenizers.byte_level, toy_tokenizers.sentencepiece])
def test_the_ids_are_those_of_tokenizer_json(tmp_path, make, model_type, class_name):
    (written := make()).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tekken.json").write_text("{}")  # with which transformers turns to mistral-common, if it has that
    folder = write(tmp_path, model_type, tokenizer_class=class_name, add_bos_token=True, legacy=True)
    served, offered = load_tokenizer(folder), auto_tokenizer(folder, False)
    for text in TEXTS:
        assert list(served.encode(text, True, False).tokens) == offered.encode(text) == written.encode(text).ids
    assert json.loads(served.json)["decoder"] == json.loads(written.to_str())["decoder"]


@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("gpt2", {}, ("<|endoftext|>", "<|endoftext|>")),
        ("mistral", {}, ("<s>", "</s>")),
        ("llama", {"tokenizer_class": "GPT2TokenizerFast", "bos_token": None}, (None, "<|endoftext|>")),
        ("qwen3", {"eos_token": "</s>"}, (None, "</s>")),
        ("qwen3_moe", {}, (None, "<|endoftext|>")),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast"}, (None, None)),
    ],
)
def test_special_tokens_that_no_file_names_are_those_of_the_class(tmp_path, model_type, config, expected):
    (written := toy_tokenizers.sentencepiece()).add_special_tokens(["<|endoftext|>"])
    written.save(str(tmp_path / "tokenizer.json"))
    tokenizer = auto_tokenizer(write(tmp_path, model_type, **config), False)
    assert (tokenizer.bos_token, tokenizer.eos_token) == expected


@pytest.mark.parametrize("class_name", ["LlamaTokenizer", None])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_sentencepiece_model_alone(tmp_path, model_type, class_name):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=tmp_path / "tokenizer", model_type="bpe", vocab_size=300,
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    served = load_tokenizer(write(tmp_path, model_type, tokenizer_class=class_name, add_bos_token=True))
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert list(served.encode(TEXTS[0], True, False).tokens) == [1, *pieces.encode(TEXTS[0])]


def test_tokens_that_only_the_config_adds_are_kept(tmp_path):
    (written := toy_tokenizers.byte_level()).save(str(tmp_path / "tokenizer.json"))
    added = {str(turn := written.get_vocab_size()): {"content": "<turn>", "special": True}}
    served = load_tokenizer(write(tmp_path, "llama", added_tokens_decoder=added, eos_token="<turn>"))
    assert served.eos_token_id == turn == tokenizers.Tokenizer.from_str(served.json).token_to_id("<turn>")


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_counts_if_the_tokenizer_has_none(tmp_path, name):
    toy_tokenizers.byte_level().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / name).write_text(json.dumps({"chat_template": "Sea"}))
    assert load_tokenizer(write(tmp_path, "gemma3")).chat_template.source() == "Sea"
    assert load_tokenizer(write(tmp_path, "gemma3", chat_template="Salt")).chat_template.source() == "Salt"


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_folder_without_a_tokenizer_names_the_flag(tmp_path, model_type):
    with pytest.raises(FatalError, match="--tokenizer-path"):
        load_tokenizer(write(tmp_path, model_type))
