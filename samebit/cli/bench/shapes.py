"""Folders for `--load-format dummy` in the shapes of published models, made without a network."""

import json
from pathlib import Path
from typing import Any

from samebit.base.errors import FatalError
from samebit.config.config_json import BadConfig

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
_SMOL = _LLAMA | {"vocab_size": 49152, "max_position_embeddings": 8192, "rope_theta": 1e5, "tie_word_embeddings": True}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
_LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHAPES: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": _SMOL
    | {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536}
    | {"num_attention_heads": 9, "num_key_value_heads": 3},
    "SmolLM2-360M": _SMOL
    | {"num_hidden_layers": 32, "hidden_size": 960, "intermediate_size": 2560}
    | {"num_attention_heads": 15, "num_key_value_heads": 5},
    "Qwen3-0.6B": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16"}
    | {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    | {"vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1e6, "tie_word_embeddings": True},
    "Llama-3.1-8B": _LLAMA
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    | {"vocab_size": 128256, "max_position_embeddings": 131072, "rope_theta": 5e5, "rope_scaling": _LLAMA3_ROPE},
}


def read_shape(shape: str) -> dict[str, Any]:
    """The keys of a config.json: a named shape's, or those of such a file or of its folder."""
    # Imports that take a while are in the functions, so that --help answers at once.
    from samebit.config.model_files import read_json
    from samebit.models.config import model_config_of

    if shape in SHAPES:
        return SHAPES[shape]
    if not (path := Path(shape)).exists():
        raise FatalError(f"the shape {shape} is neither a config.json nor one of {', '.join(SHAPES)}")
    keys = read_json(path := path / "config.json" if path.is_dir() else path)
    try:
        model_config_of(keys)
    except BadConfig as error:
        raise FatalError(f"{path} {error}") from None
    return keys


def vocabulary_size(keys: dict[str, Any]) -> int:
    from samebit.models.config import model_config_of

    return model_config_of(keys).vocab_size


def write_model(keys: dict[str, Any], folder: Path) -> Path:
    """All but the weights. Its tokenizer has the 256 bytes, and then a made-up word for each further id."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = (f"Ġw{i}" for i in range(256, vocabulary_size(keys)))
    spellings = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({spelling: i for i, spelling in enumerate(spellings)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps(keys))
    return folder
