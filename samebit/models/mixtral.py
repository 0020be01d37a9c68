"""Mixtral, in which every layer is a mixture of experts."""

from typing import ClassVar

from samebit.config.config_json import Size
from samebit.kernels.interface import Routing
from samebit.models.blocks import Mixture
from samebit.models.family import Count, Epsilon
from samebit.models.transformer import Place, Windowed
from samebit.weights.spellings import Spellings

_RENAMED = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


class Mixtral(Windowed, kw_only=True):
    tokenizer_class: ClassVar = "LlamaTokenizer"
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    reads_layer_types: ClassVar = False
    rope_defaults: ClassVar = {"rope_theta": 1e6}

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Count | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def experts(self) -> tuple[int, int]:
        return self.num_local_experts, self.num_experts_per_tok

    def spellings(self) -> Spellings:
        return Spellings(_RENAMED, experts=self.num_local_experts)

    def feed_forward(self, at: Place) -> Mixture:
        return self.mixture(at, self.intermediate_size, Routing(self.num_experts_per_tok))
