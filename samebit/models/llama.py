"""Llama 1 to 3, which is the usual decoder as it stands."""

from typing import ClassVar

from samebit.models.transformer import Transformer


class Llama(Transformer, kw_only=True):
    tokenizer_class: ClassVar = "LlamaTokenizer"
    is_plain: ClassVar = True
    wrappers: ClassVar = ("llava", "llava_next")
    wrapped_defaults: ClassVar = {
        "vocab_size": 32000,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
    }
