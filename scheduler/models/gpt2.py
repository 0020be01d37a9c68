"""GPT-2."""

import math
from collections.abc import Callable

from samebit.config.model_config import ModelConfig
from samebit.kernels.interface import Activation, Array, Batch, Linear
from samebit.scheduler.weights.parameters import Parameters


class _Layer:
    def __init__(self, prefix: str, config: ModelConfig, make: Parameters) -> None:
        def linear(name: str, inputs: int, outputs: int, activation: Activation = "none") -> Linear:
            return make.linear({f"{prefix}.{name}": outputs}, inputs, True, activation, transposed=True)

        hidden = config.hidden_size
        self.attention_norm = make.layer_norm(f"{prefix}.ln_1")
        self.qkv = make.qkv({f"{prefix}.attn.c_attn": 3 * hidden}, biased=True, transposed=True)
        self.out = linear("attn.c_proj", hidden, hidden)
        self.mlp_norm = make.layer_norm(f"{prefix}.ln_2")
        self.up = linear("mlp.c_fc", hidden, config.mlp_size, "gelu")
        self.down = linear("mlp.c_proj", config.mlp_size, hidden)


class GPT2:
    """GPT-2's forward pass."""

    def __init__(self, config: ModelConfig, make: Parameters) -> None:
        self._embedding, self._head = make.embedding_and_head("wte")
        self._positions = make.linear({"wpe": config.max_positions}, config.hidden_size, biased=False)
        self._scale = 1 / math.sqrt(config.head_size)
        self._layers = [_Layer(f"h.{number}", config, make) for number in range(config.layers)]
        self._norm = make.layer_norm("ln_f")

    def forward(self, batch: Batch, attention: Callable[..., Array]) -> Array:
        x = self._embedding.look_up(batch.tokens) + self._positions.look_up(batch.positions)
        for number, layer in enumerate(self._layers):
            attended = attention(number, layer.qkv(layer.attention_norm(x)), batch, self._scale)
            if layer is self._layers[-1]:
                x, attended = x[batch.wanted], attended[batch.wanted]
            x = layer.out(attended, residual=x)
            x = layer.down(layer.up(layer.mlp_norm(x)), residual=x)
        return x

    def logits(self, hidden: Array) -> Array:
        return self._head(self._norm(hidden))
