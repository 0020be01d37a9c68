"""GPT-2."""

from collections.abc import Callable

from samebit._model_config import ModelConfig
from samebit.kernels._interface import Activation, Array, Batch, Kernels, Linear
from samebit.scheduler._checkpoint import Checkpoint
from samebit.scheduler._models.embedding import embedding_and_head


def _norm(name: str, config: ModelConfig, weights: Checkpoint, kernels: Kernels) -> Callable[[Array], Array]:
    weight, bias = (weights.take(f"{name}.{part}", config.hidden_size) for part in ("weight", "bias"))
    return kernels.layer_norm(weight, bias, config.norm_epsilon)


class _Layer:
    def __init__(self, prefix: str, config: ModelConfig, weights: Checkpoint, kernels: Kernels) -> None:
        def linear(name: str, inputs: int, outputs: int, activation: Activation = "none") -> Linear:
            weight = weights.take(f"{prefix}.{name}.weight", inputs, outputs).T  # GPT-2 stores it transposed
            return kernels.linear(weight, weights.take(f"{prefix}.{name}.bias", outputs), activation)

        hidden = config.hidden_size
        self.attention_norm = _norm(f"{prefix}.ln_1", config, weights, kernels)
        self.qkv = linear("attn.c_attn", hidden, 3 * hidden)
        self.out = linear("attn.c_proj", hidden, hidden)
        self.mlp_norm = _norm(f"{prefix}.ln_2", config, weights, kernels)
        self.up = linear("mlp.c_fc", hidden, config.mlp_size, "gelu")
        self.down = linear("mlp.c_proj", config.mlp_size, hidden)


class GPT2:
    def __init__(self, config: ModelConfig, weights: Checkpoint, kernels: Kernels) -> None:
        self._embedding, self._head = embedding_and_head("wte.weight", config, weights, kernels)
        self._positions = kernels.linear(weights.take("wpe.weight", config.max_positions, config.hidden_size))
        self._scale = config.head_size**-0.5
        self._layers = [_Layer(f"h.{number}", config, weights, kernels) for number in range(config.layers)]
        self._norm = _norm("ln_f", config, weights, kernels)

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
