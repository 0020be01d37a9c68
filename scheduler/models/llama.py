"""Llama 1 to 3, and its variants: Mistral has a sliding window, Qwen2 biases, and Qwen3 a norm on each head."""

import math
from collections.abc import Callable

from samebit.config.model_config import ModelConfig
from samebit.kernels.interface import Array, Batch
from samebit.scheduler.models.rope import rope_frequencies
from samebit.scheduler.weights.parameters import Parameters


class _Layer:
    def __init__(self, prefix: str, config: ModelConfig, make: Parameters) -> None:
        attention, mlp, hidden, inner = f"{prefix}.self_attn", f"{prefix}.mlp", config.hidden_size, config.mlp_size
        q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        self.attention_norm = make.rms_norm(f"{prefix}.input_layernorm")
        self.qkv = make.qkv(qkv, config.qkv_bias)
        self.head_norm = make.head_norm(f"{attention}.q_norm", f"{attention}.k_norm") if config.head_norm else None
        self.out = make.linear({f"{attention}.o_proj": hidden}, q, config.output_bias)
        self.mlp_norm = make.rms_norm(f"{prefix}.post_attention_layernorm")
        self.gate_up = make.linear(gate_up, hidden, config.mlp_bias, "gated_silu")
        self.down = make.linear({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias)


class Llama:
    """Llama's forward pass."""

    def __init__(self, config: ModelConfig, make: Parameters) -> None:
        assert config.rope is not None
        self._embedding, self._head = make.embedding_and_head("embed_tokens")
        self._rope = make.kernels.rope(*rope_frequencies(config.rope, config.head_size))
        self._windows = config.windows or (None,) * config.layers
        self._scale = 1 / math.sqrt(config.head_size)
        self._layers = [_Layer(f"layers.{number}", config, make) for number in range(config.layers)]
        self._norm = make.rms_norm("norm")

    def forward(self, batch: Batch, attention: Callable[..., Array]) -> Array:
        x = self._embedding.look_up(batch.tokens)
        rotations = self._rope(batch.positions)
        for number, layer in enumerate(self._layers):
            qkv = layer.qkv(layer.attention_norm(x))
            if layer.head_norm:
                qkv = layer.head_norm(qkv)
            attended = attention(number, qkv, batch, self._scale, rotations, self._windows[number])
            if layer is self._layers[-1]:
                x, attended = x[batch.wanted], attended[batch.wanted]
            x = layer.out(attended, residual=x)
            x = layer.down(layer.gate_up(layer.mlp_norm(x)), residual=x)
        return x

    def logits(self, hidden: Array) -> Array:
        return self._head(self._norm(hidden))
