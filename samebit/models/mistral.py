"""Mistral and Ministral, which have a sliding window."""

from typing import ClassVar

from samebit.config.config_json import Size
from samebit.models.transformer import Windowed


class Mistral(Windowed, kw_only=True):
    other_names: ClassVar = ("ministral",)
    tokenizer_class: ClassVar = "LlamaTokenizer"
    is_plain: ClassVar = True
    wrappers: ClassVar = ("mistral3",)
    wrapped_defaults: ClassVar = {
        "vocab_size": 32000,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
    }

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
