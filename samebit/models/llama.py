"""Llama 1 to 3, and its variants: Mistral has a sliding window, Qwen2 biases, and Qwen3 a norm on each head."""

import math
from collections.abc import Callable

from samebit.config.model_config import ModelConfig
from samebit.kernels.interface import Array
from samebit.models.interface import Context
from samebit.models.rope import rope_frequencies
from samebit.weights.parameters import Parameters


class _Layer:
    def __init__(self, number: int, config: ModelConfig, make: Parameters, rope: Callable[[Array], Array]) -> None:
        prefix, window = f"layers.{number}", config.windows[number] if config.windows else None
        attention, mlp, hidden, inner = f"{prefix}.self_attn", f"{prefix}.mlp", config.hidden_size, config.mlp_size
        q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        self.attention_norm = make.rms_norm(f"{prefix}.input_layernorm")
        self.qkv = make.qkv(qkv, config.qkv_bias)
        self.head_norm = make.head_norm(f"{attention}.q_norm", f"{attention}.k_norm") if config.head_norm else None
        self.attention = make.attention(1 / math.sqrt(config.head_size), rope, window)
        self.out = make.linear({f"{attention}.o_proj": hidden}, q, config.output_bias)
        self.mlp_norm = make.rms_norm(f"{prefix}.post_attention_layernorm")
        self.gate_up = make.linear(gate_up, hidden, config.mlp_bias, "gated_silu")
        self.down = make.linear({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias)

    def __call__(self, x: Array, context: Context, wanted: Array | None = None) -> Array:
        qkv = self.qkv(self.attention_norm(x))
        attended = context.attend(self.attention, self.head_norm(qkv) if self.head_norm else qkv)
        if wanted is not None:
            x, attended = x[wanted], attended[wanted]
        x = self.out(attended, residual=x)
        return self.down(self.gate_up(self.mlp_norm(x)), residual=x)


class Llama:
    """Llama's forward pass."""

    def __init__(self, config: ModelConfig, make: Parameters) -> None:
        assert config.rope is not None
        self._embedding, self._head = make.embedding_and_head("embed_tokens")
        rope = make.kernels.rope(*rope_frequencies(config.rope, config.head_size))
        self.layers = [_Layer(number, config, make, rope) for number in range(config.layers)]
        self._norm = make.rms_norm("norm")

    def embed(self, tokens: Array, positions: Array) -> Array:
        return self._embedding.look_up(tokens)

    def logits(self, hidden: Array) -> Array:
        return self._head(self._norm(hidden))
