"""Qwen3, which normalises each head's query and key."""

from samebit.config.config_json import Size
from samebit.models.qwen2 import Qwen2


class Qwen3(Qwen2, kw_only=True):
    head_dim: Size | None = 128

    def attention_biases(self) -> tuple[bool, bool]:
        return self.attention_bias, self.attention_bias

    def has_head_norm(self) -> bool:
        return True
