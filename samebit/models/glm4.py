"""GLM-4-0414 and GLM-Z1: norms on both sides of each block, and a RoPE on neighbouring pairs in half of each head."""

from typing import ClassVar

from samebit.config.config_json import Size
from samebit.models.blocks import Around, Mlp, Step
from samebit.models.family import Epsilon
from samebit.models.transformer import Place, Transformer


class Glm4(Transformer, kw_only=True):
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.5}

    num_key_value_heads: Size = 2
    head_dim: Size = 128
    max_position_embeddings: Size = 131072
    rms_norm_eps: Epsilon = 1.5625e-7
    attention_bias: bool = True

    def attention_biases(self) -> tuple[bool, bool]:
        return self.attention_bias, False

    def norms(self, at: Place) -> tuple[Around, Around]:
        return (
            self.around(at, "input_layernorm", "post_self_attn_layernorm"),
            self.around(at, "post_attention_layernorm", "post_mlp_layernorm"),
        )

    def qkv(self, at: Place) -> Step:
        """The kernels pair the first half with the second. Reordering queries and keys alike keeps their scores."""
        parts, size, turned = self.qkv_parts(at), self.head_size, self.rope.dimensions(self.head_size)
        in_a_head = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, size)]
        queries_and_keys = [*parts][:2]
        orders = {
            name: [head + row for head in range(0, parts[name], size) for row in in_a_head] for name in queries_and_keys
        }
        return at.make.qkv(parts, self.attention_bias, orders=orders)

    def feed_forward(self, at: Place) -> Mlp:
        return self.mlp(at, "mlp", self.intermediate_size, fused=True)
