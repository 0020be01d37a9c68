"""Llama 1 to 3, and its variants: Mistral has a sliding window, Qwen2 biases, and Qwen3 a norm on each head."""

from collections.abc import Callable

import numpy as np

from samebit._model_config import ModelConfig
from samebit.kernels._interface import Activation, Array, Batch, Kernels, Linear
from samebit.scheduler._checkpoint import Checkpoint
from samebit.scheduler._models.embedding import embedding_and_head
from samebit.scheduler._models.rope import rope_frequencies


def _head_norm(prefix: str, config: ModelConfig, weights: Checkpoint, kernels: Kernels) -> Callable[[Array], Array]:
    """For the query and key heads, which come first in qkv."""
    q, k = (weights.take(f"{prefix}.{name}.weight", config.head_size) for name in ("q_norm", "k_norm"))
    return kernels.rms_norm(np.stack([q] * config.heads + [k] * config.kv_heads), config.norm_epsilon)


class _Layer:
    def __init__(self, prefix: str, config: ModelConfig, weights: Checkpoint, kernels: Kernels) -> None:
        def linear(parts: dict[str, int], inputs: int, biased: bool, activation: Activation = "none") -> Linear:
            """Projections of the same input, by name and number of outputs, as one matrix."""
            weight = np.concatenate(
                [weights.take(f"{prefix}.{name}.weight", size, inputs) for name, size in parts.items()]
            )
            biases = [weights.take(f"{prefix}.{name}.bias", size) for name, size in parts.items() if biased]
            return kernels.linear(weight, np.concatenate(biases) if biased else None, activation)

        hidden, inner, epsilon = config.hidden_size, config.mlp_size, config.norm_epsilon
        q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        self.attention_norm = kernels.rms_norm(weights.take(f"{prefix}.input_layernorm.weight", hidden), epsilon)
        self.qkv = linear(qkv, hidden, config.qkv_bias)
        self.head_norm = _head_norm(f"{prefix}.self_attn", config, weights, kernels) if config.head_norm else None
        self.out = linear({"self_attn.o_proj": hidden}, q, config.output_bias)
        self.mlp_norm = kernels.rms_norm(weights.take(f"{prefix}.post_attention_layernorm.weight", hidden), epsilon)
        self.gate_up = linear({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden, config.mlp_bias, "gated_silu")
        self.down = linear({"mlp.down_proj": hidden}, inner, config.mlp_bias)


class Llama:
    def __init__(self, config: ModelConfig, weights: Checkpoint, kernels: Kernels) -> None:
        assert config.rope is not None
        self._embedding, self._head = embedding_and_head("embed_tokens.weight", config, weights, kernels)
        self._rope = kernels.rope(*rope_frequencies(config.rope, config.head_size))
        self._windows = config.windows or (None,) * config.layers
        self._scale = config.head_size**-0.5
        self._layers = [_Layer(f"layers.{number}", config, weights, kernels) for number in range(config.layers)]
        self._norm = kernels.rms_norm(weights.take("norm.weight", config.hidden_size), config.norm_epsilon)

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
