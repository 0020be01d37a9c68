"""Qwen2 and Qwen2.5, whose queries, keys and values have biases."""

from typing import ClassVar

from samebit.config.config_json import Size
from samebit.models.transformer import Windowed


class Qwen2(Windowed, kw_only=True):
    tokenizer_class: ClassVar = "Qwen2Tokenizer"
    wrappers: ClassVar = ("llava_onevision", "internvl")
    wrapped_defaults: ClassVar = {
        "vocab_size": 151936,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_attention_heads": 32,
    }

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, number: int) -> bool:
        return number >= self.max_window_layers

    def attention_biases(self) -> tuple[bool, bool]:
        return True, False
