"""GPT-2."""

import math

from samebit.config.model_config import ModelConfig
from samebit.kernels.interface import Activation, Array, Linear
from samebit.models.interface import Context
from samebit.weights.parameters import Parameters


class _Layer:
    def __init__(self, prefix: str, config: ModelConfig, make: Parameters) -> None:
        def linear(name: str, inputs: int, outputs: int, activation: Activation = "none") -> Linear:
            return make.linear({f"{prefix}.{name}": outputs}, inputs, True, activation, transposed=True)

        hidden = config.hidden_size
        self.attention_norm = make.layer_norm(f"{prefix}.ln_1")
        self.qkv = make.qkv({f"{prefix}.attn.c_attn": 3 * hidden}, biased=True, transposed=True)
        self.attention = make.attention(1 / math.sqrt(config.head_size))
        self.out = linear("attn.c_proj", hidden, hidden)
        self.mlp_norm = make.layer_norm(f"{prefix}.ln_2")
        self.up = linear("mlp.c_fc", hidden, config.mlp_size, "gelu")
        self.down = linear("mlp.c_proj", config.mlp_size, hidden)

    def __call__(self, x: Array, context: Context, wanted: Array | None = None) -> Array:
        attended = context.attend(self.attention, self.qkv(self.attention_norm(x)))
        if wanted is not None:
            x, attended = x[wanted], attended[wanted]
        x = self.out(attended, residual=x)
        return self.down(self.up(self.mlp_norm(x)), residual=x)


class GPT2:
    """GPT-2's forward pass."""

    def __init__(self, config: ModelConfig, make: Parameters) -> None:
        self._embedding, self._head = make.embedding_and_head("wte")
        self._positions = make.linear({"wpe": config.max_positions}, config.hidden_size, biased=False)
        self.layers = [_Layer(f"h.{number}", config, make) for number in range(config.layers)]
        self._norm = make.layer_norm("ln_f")

    def embed(self, tokens: Array, positions: Array) -> Array:
        return self._embedding.look_up(tokens) + self._positions.look_up(positions)

    def logits(self, hidden: Array) -> Array:
        return self._head(self._norm(hidden))
