"""GPT-NeoX and Pythia: LayerNorm, attention and the MLP side by side, and RoPE on a quarter of each head."""

from typing import ClassVar

from samebit.kernels.interface import Activation
from samebit.models.blocks import Decoder, DecoderLayer, Mlp, SelfAttention, Step
from samebit.models.family import TANH_GELUS, Epsilon, Sizes
from samebit.models.transformer import Place, Transformer
from samebit.weights.parameters import Parameters
from samebit.weights.spellings import Spellings


class GptNeox(Transformer, kw_only=True):
    supported: ClassVar = {"hidden_act": ("gelu", *TANH_GELUS)}
    aliases: ClassVar = {"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"}
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.25}

    attention_bias: bool = True
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-5
    use_parallel_residual: bool = True

    @property
    def kv_heads(self) -> int:
        return self.num_attention_heads

    def sizes(self) -> Sizes:
        return super().sizes() | {"norm_epsilon": self.layer_norm_eps}

    def spellings(self) -> Spellings:
        return Spellings({r"^gpt_neox\.": "", r"^embed_out\.": "lm_head."}, skipped=(r"\.attention\.(masked_)?bias$",))

    def build(self, make: Parameters) -> Decoder:
        embedding, head = make.embedding_and_head("embed_in")
        return Decoder(embedding, [*map(self.layer, self.places(make))], self.norm(make, "final_layer_norm"), head)

    def layer(self, at: Place) -> DecoderLayer:
        return DecoderLayer(*self.norms(at), self.attention(at), self.feed_forward(at), self.use_parallel_residual)

    def norm(self, make: Parameters, name: str, for_matmul: bool = True) -> Step:
        return make.layer_norm(name)

    def attention(self, at: Place) -> SelfAttention:
        """It stores each head's query, key and value together."""
        name, size, hidden = at.name("attention.query_key_value"), self.head_size, self.hidden_size
        starts = [(3 * head + part) * size for part in range(3) for head in range(self.num_attention_heads)]
        order = [start + row for start in starts for row in range(size)]
        qkv = at.make.qkv({name: len(order)}, self.attention_bias, orders={name: order})
        out = at.make.linear({at.name("attention.dense"): hidden}, len(order) // 3, self.attention_bias)
        return SelfAttention(qkv, self.attention_layer(at), out)

    def feed_forward(self, at: Place) -> Mlp:
        hidden, inner = self.hidden_size, self.intermediate_size
        activation: Activation = "exact_gelu" if self.hidden_act == "gelu" else "gelu"
        up = at.make.linear({at.name("mlp.dense_h_to_4h"): inner}, hidden, True, activation)
        return Mlp(up, at.make.linear({at.name("mlp.dense_4h_to_h"): hidden}, inner, True))
